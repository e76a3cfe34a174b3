"""Prepares sources into shards, on this machine."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.configs.settings import Settings
from wamkit.configs.system.signals import Interrupted, interruptible
from wamkit.data_prep import prepare as steps
from wamkit.data_prep.plan import PreparePlan
from wamkit.data_prep.robots import mark_several_robots, plan_robots
from wamkit.data_prep.shards.layout import read_version
from wamkit.data_prep.worker import PartJob, run_jobs
from wamkit.launchers.local.processes import run_processes
from wamkit.launchers.workflows.arguments import Url, as_url, require_settings
from wamkit.launchers.workflows.caller import restoring_process

log = logging.getLogger(__name__)


class PrepareResult(NamedTuple):
    """What a shard set holds after `prepare`."""

    url: str
    version: int  # of its manifest; adding or changing a source makes a new one
    windows: int  # of all robots that the sources belong to
    summary: str  # as `wam prepare` prints it


def prepare(
    sources: Url | Sequence[Url], out: Url, settings: Settings | None = None, *, add_facts: bool = True
) -> PrepareResult:
    """Turns robot demos and action-free video into shards, as `wam prepare` does.

    Called again, it goes on from the finished parts, and encodes nothing that `out` already holds. Sources that
    differ in their actions, state, cameras or frame rate are stored as different robots.

    Args:
        sources: One folder or URL, or several. `"sample"` is the bundled demos.
        out: The folder or URL of the shard set.
        settings: From `load_settings`. Its `prepare` and `launch` sections apply. The default is the `tiny` preset.
        add_facts: Whether to add the episodes' motion and flags to sources that an earlier release stored.

    Returns:
        The shard set's URL, version and number of windows, and a summary to print.

    Raises:
        UserError: A source is broken, or does not fit the settings or the sources that `out` already holds.
        Interrupted: Ctrl-C or a signal stopped the work. The finished parts are kept.
        OSError: The disk or the object store failed.
    """
    settings = load_settings() if settings is None else require_settings(settings)
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    urls = [as_url(source) for source in sources]
    make_plan = partial(plan_robots, urls, as_url(out), settings.prepare)
    with restoring_process(), _resumable():
        plans = make_plan()
        try:
            return _encode_and_commit(as_url(out), plans, settings, add_facts)
        except FileNotFoundError:
            # If the same command runs twice at once, the first to commit clears the other's unfinished files away.
            plans = make_plan()
            if any(plan.new for plan in plans):
                raise
            return _encode_and_commit(as_url(out), plans, settings, add_facts)


def prepare_share(sources: Sequence[str], out: str, settings: Settings, share: tuple[int, int]) -> None:
    """Encodes only `share` (I of N) of the parts, as one job of an array does. A later `prepare` commits them."""
    with _resumable():
        try:
            for plan in plan_robots(sources, out, settings.prepare):
                _encode(plan, settings, share)
        except FileNotFoundError:
            # Another job has committed these sources, and cleared this one's unfinished files away.
            if any(plan.new for plan in plan_robots(sources, out, settings.prepare)):
                raise


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        # A part appears whole or not at all, so the work may be dropped at any point.
        with interruptible():
            yield
    except Interrupted:
        raise Interrupted("stopped; the same command goes on from the finished parts") from None


def _encode_and_commit(out: str, plans: Sequence[PreparePlan], settings: Settings, add_facts: bool) -> PrepareResult:
    has_several_robots = any(plan.out != out for plan in plans)
    if has_several_robots:
        mark_several_robots(out)
    windows = 0
    summaries = []
    # Nothing is committed until all is encoded, or a failure would leave a set that seems whole but lacks a robot.
    for plan in plans:
        _encode(plan, settings, share=(0, 1))
    for plan in plans:
        manifest = steps.finish(plan)
        if add_facts:
            steps.add_missing_facts(plan)
        windows += sum(stored.windows for stored in manifest.sources)
        if has_several_robots:
            sizes = f"{manifest.inputs.action_dim} action and {manifest.inputs.state_dim} state values"
            summaries.append(f"Robot {manifest.robot}, with {sizes}:")
        summaries.append(steps.summary(plan, manifest))
    return PrepareResult(out, read_version(out).version, windows, "\n".join(summaries))


def _encode(plan: PreparePlan, settings: Settings, share: tuple[int, int]) -> None:
    launch = settings.launch
    gpus = torch.cuda.device_count() if plan.new and launch.device != "cpu" else 0
    if plan.new and launch.device == "cuda" and not gpus:
        raise UserError("launch.device=cuda, but torch finds no GPU here; use launch.device=cpu")
    if jobs := steps.begin(plan, share):
        log.info("parts to encode: %d", len(jobs))
        processes = min(launch.processes or gpus or 1, len(jobs))
        run_processes(partial(_encode_in_process, plan, jobs, gpus), processes)


def _encode_in_process(plan: PreparePlan, jobs: list[PartJob], gpus: int, index: int, count: int) -> None:
    device = torch.device("cuda", index % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    # Sorting by kind gives each process an equal share of the windows, which cost far more than the text.
    own_jobs = sorted(jobs, key=lambda job: job.part.kind)[index::count]
    with interruptible():
        run_jobs(plan, own_jobs, device, index)
