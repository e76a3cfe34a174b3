"""`wam prepare`: demos and action-free video to shards."""

import argparse
import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.configs.system.signals import INTERRUPTED, on_stop_signal
from wamkit.data_prep import prepare as steps
from wamkit.data_prep.plan import PreparePlan
from wamkit.data_prep.worker import PartJob, run_jobs
from wamkit.launchers.commands.arguments import (
    add_cluster,
    add_settings,
    cluster_of,
    parse_share,
    positionals_of,
    settings_of,
)
from wamkit.launchers.local.processes import run_processes

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "SOURCE")
    parser.add_argument("--out", required=True, metavar="URL", help="where the shards go: a folder or s3://...")
    parser.add_argument(
        "--part", type=parse_share, metavar="I/N", help="do only share I (from 0) of N, and do not commit"
    )
    add_cluster(parser)


def run(args: argparse.Namespace) -> int:
    if args.part and args.cluster:
        raise UserError("--cluster queues every part by itself; leave out --part")
    return prepare_or_queue(positionals_of(args), args.out, settings_of(args), args, args.part)


def prepare_or_queue(
    sources: Sequence[str], out: str, settings: Settings, args: argparse.Namespace, share: tuple[int, int] | None = None
) -> int:
    if not (cluster := cluster_of(args)):
        return 0 if prepare(sources, out, settings, share) else INTERRUPTED
    from wamkit.launchers.slurm import stages

    chain = stages.new_chain(cluster, settings)
    if stages.add_prepare(chain, sources, out):
        stages.send(chain, args.dry_run)
    else:
        print(f"{out} holds these sources already, so no job is needed.")
    return 0


def prepare(sources: Sequence[str], out: str, settings: Settings, share: tuple[int, int] | None = None) -> bool:
    """Whether it finished, rather than stopped on a signal. With a `share` it does not commit."""
    finished = _unless_stopped(partial(_prepare, sources, out, settings, share))
    if not finished:
        log.warning("stopped; the same command goes on from the finished parts")
    return finished


def _prepare(sources: Sequence[str], out: str, settings: Settings, share: tuple[int, int] | None) -> bool:
    plan = steps.checked_plan(sources, out, settings.prepare)
    gpus = 0 if settings.launch.device == "cpu" or not plan.new else torch.cuda.device_count()
    if plan.new and settings.launch.device == "cuda" and not gpus:
        raise UserError("launch.device=cuda, but torch finds no GPU here; use launch.device=cpu")
    try:
        return _encode_and_commit(plan, settings, gpus, share)
    except FileNotFoundError:
        # The same command, run twice at once: the first to commit clears the other's unfinished files away.
        if (plan := steps.checked_plan(sources, out, settings.prepare)).new:
            raise
        return _encode_and_commit(plan, settings, gpus, share)


def _encode_and_commit(plan: PreparePlan, settings: Settings, gpus: int, share: tuple[int, int] | None) -> bool:
    jobs = steps.begin(plan, share or (0, 1))
    if jobs:
        log.info("parts to encode: %d", len(jobs))
        count = min(settings.launch.processes or gpus or 1, len(jobs))
        if not run_processes(partial(_work, plan, jobs, gpus), count):
            return False
    print(f"share {share[0]}/{share[1]} of {plan.out} is done" if share else steps.summary(plan, steps.finish(plan)))
    return True


def _work(plan: PreparePlan, jobs: list[PartJob], gpus: int, index: int, count: int) -> bool:
    device = torch.device("cuda", index % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    # Sorted by kind, so that each process gets its share of the windows.
    mine = sorted(jobs, key=lambda job: job.part.kind)[index::count]
    return _unless_stopped(partial(run_jobs, plan, mine, device, index))


class _Stopped(BaseException):
    """Not an Exception, which a library might catch."""


def _unless_stopped(work: Callable[[], bool | None]) -> bool:
    """Parts appear whole or not at all, so work may be dropped at any point."""

    def stop() -> None:
        raise _Stopped

    try:
        with on_stop_signal(stop):
            return work() is not False
    except _Stopped:
        return False
