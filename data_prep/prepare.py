"""The steps of `wam prepare`: `plan_shard_set`, `begin` and `finish`. A launcher runs the parts before `finish`."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.spec import Inputs
from wamkit.configs.system.retry import storage_errors
from wamkit.data_prep import agreement, progress, shards
from wamkit.data_prep.changes import change_lines
from wamkit.data_prep.episode_facts import add_facts
from wamkit.data_prep.plan import PreparePlan, make_plan, refuse_other_reading
from wamkit.data_prep.shards import versions
from wamkit.data_prep.shards.gather import gather
from wamkit.data_prep.shards.layout import Skipped, StoredSource
from wamkit.data_prep.shards.repeats import find_repeats
from wamkit.data_prep.shards.staging import StagingArea
from wamkit.data_prep.shards.summary import remark_lines
from wamkit.data_prep.sources import FoundSource
from wamkit.data_prep.worker import PartJob

log = logging.getLogger(__name__)

SHOWN_NOTES = 10


def plan_shard_set(
    datasets: Sequence[FoundSource], out: str, settings: PrepareSettings, check_unused: bool
) -> PreparePlan:
    """Returns the plan of `make_plan`, checked against the unfinished work in `out`. It writes nothing."""
    with storage_errors("read", format_list((dataset.url for dataset in datasets), 3)):
        plan = make_plan(datasets, out, settings, check_unused)
    shards.check_claim(out, plan.shared_settings)
    for entry in plan.new:
        progress.check_name(out, entry)
    new = {entry.source.name: entry.source for entry in plan.new if not entry.replaces}
    if not new:
        return plan
    for begun in progress.unfinished_sources(out):
        if begun.name in new and begun.key != new[begun.name].key and progress.has_windows(out, begun):
            refuse_other_reading(begun.details["reading"], new[begun.name], out)
            log.warning(
                "%s has other episodes, instructions or parts than when it was begun: it starts again", begun.name
            )
    return plan


def begin(plan: PreparePlan, share: tuple[int, int] = (0, 1)) -> list[PartJob]:
    """Claims the output of `plan`, and returns the unfinished parts that fall in `share`, which is (I, N)."""
    if plan.new:
        shards.claim(plan.out, plan.shared_settings)
    if any(entry.replaces for entry in plan.new):
        # After a kill in a commit, the plan may rest on a manifest that is behind. The next one must not.
        with closing(StagingArea(plan.out, "commit")) as stage:
            versions.update_latest(stage)
    index, count = share
    jobs = []
    for position, entry in enumerate(plan.new):
        progress.claim_name(plan.out, entry)
        # A claim ends with its commit, which another job may have made since this one was planned.
        if versions.is_in(versions.newest(plan.out), plan.out, entry.source):
            continue
        progress.open_source(plan.out, entry)
        # The share that a part falls in must not depend on what is finished, or on the other sources.
        first = zlib.crc32(entry.source.name.encode())
        missing = shards.missing_parts(plan.out, entry.source)
        jobs += [PartJob(position, part) for part in missing if (first + part.number) % count == index]
    # Until now, another job could still replace the settings.
    shards.check_claim(plan.out, plan.shared_settings)
    return jobs


def finish(plan: PreparePlan) -> shards.ShardManifest:
    """Commits the sources of `plan`, whose parts must all be finished, and returns the new manifest."""
    sources = list(plan.stored)
    for entry in plan.new:
        progress.check_unchanged(plan.out, entry)
        source = entry.source
        cut = progress.count_cut_instructions(plan.out, source)
        sources.append(source.model_copy(update={"details": source.details | {"cut_instructions": cut}}))
    shards.check_claim(plan.out, plan.shared_settings)
    manifest = shards.commit(plan.out, plan.inputs, sources, partial(_review, plan.settings.skip_broken))
    # Only now are these names ours for good, so that nothing removed below can be another job's to commit.
    keys = {source.name: source.key for source in sources}
    for begun in progress.unfinished_sources(plan.out):
        # The tars of an attempt on an earlier state of a source would pass for more windows. An attempt on the
        # version after ours is another job's.
        if begun.name in keys and keys[begun.name] not in (begun.key, *begun.earlier_keys):
            progress.remove_source(plan.out, begun)
    for name in keys:
        progress.release_name(plan.out, name)
    return manifest


def add_missing_facts(plan: PreparePlan) -> None:
    """Records the facts about the episodes of those sources of `plan` that were stored without. It encodes nothing."""
    for dataset in plan.without_facts:
        stored = shards.ShardSet(plan.out)
        index = next(index for index in stored.indexes if index.source.name == dataset.name)
        with closing(stored.fetcher):
            if index.source not in plan.stored:  # Another job has just changed it.
                continue
            try:
                add_facts(plan.out, index, dataset, plan.inputs.fps)
            except UserError as error:
                # The shards are complete, and serve every run that needs no facts.
                log.warning(
                    "%s has no facts about its episodes (%s); prepare it into a new folder", dataset.name, error
                )


def _review(skip_broken: bool, stage: StagingArea, earlier: Sequence[StoredSource], new: StoredSource) -> StoredSource:
    """Compares a source with the others, some of which another job may have added since the plan was made."""
    agreement.check_meanings([stored.source for stored in earlier], [new.source])
    skipped = []
    notes = []
    for repeat in find_repeats(stage.url, earlier, new):
        first = repeat.first_source.source
        cause = f"it is the same as {first.name}, {repeat.first_name}"
        # A repeat within one dataset is its author's choice, and a dataset in another order is no copy of the files.
        if first.name == new.source.name or first.details.get("orders", {}) != new.source.details["orders"]:
            notes.append(f"{repeat.name}: {cause}")
        else:
            skipped.append(Skipped(episode=repeat.number, name=repeat.name, cause=cause))
    if skipped and not skip_broken:
        raise UserError(
            f"{len(skipped):,} of the {new.episodes:,} episodes of {new.source.name} would be in {stage.url} twice "
            f"({skipped[0].name}: {skipped[0].cause}); leave one of the two sources out, or only the repeats "
            "with prepare.skip_broken=true, which also leaves out broken episodes"
        )
    if skipped:
        new = gather(stage, new.source, skipped)
    return new.model_copy(update={"notes": (*new.notes, *notes)})


def summary(plan: PreparePlan, manifest: shards.ShardManifest) -> str:
    """Returns the text that `wam prepare` prints once `plan` is committed as `manifest`."""
    new = {entry.source.name: entry.replaces for entry in plan.new}
    lines: list[str] = []
    for stored in manifest.sources:
        lines += _source_lines(stored, manifest.inputs, stored.source.name in new)
        if replaced := new.get(stored.source.name):
            lines += change_lines(plan.out, replaced, stored)
    total = sum(stored.windows for stored in manifest.sources)
    lines.append(f"{plan.out}: {total:,} windows at {manifest.inputs.fps:g} fps, version {manifest.version}")
    return "\n".join(lines)


def _source_lines(stored: StoredSource, inputs: Inputs, is_new: bool) -> Iterator[str]:
    source = stored.source
    details = source.details
    title = source.name if is_new else f"{source.name} (already there)"
    unit = "windows" if source.action_dim else "action-free windows"
    minutes = stored.frames / inputs.fps / 60
    cameras = ", ".join(filter(None, details["reading"]["cameras"]))
    yield f"{title}: {stored.episodes:,} episodes, {stored.windows:,} {unit}, {minutes:,.1f} minutes, from {cameras}"
    counts = {
        "episodes without an instruction": details["without_instruction"],
        f"instructions cut to {inputs.text_len} tokens": details["cut_instructions"],
        "broken episodes skipped (the manifest lists them)": len(stored.skipped),
    }
    for what, count in counts.items():
        if count:
            yield f"  {what}: {count:,}"
    for kind in details.get("orders", ()):
        yield f"  {kind} values were put in the order of the other sources"
    yield from remark_lines(details, stored.notes, SHOWN_NOTES)
