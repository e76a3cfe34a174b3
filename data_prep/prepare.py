"""The steps of `wam prepare`: plan, find the parts that are left, (the launcher runs them,) commit."""

import logging
import zlib
from collections.abc import Sequence
from functools import partial

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.spec import Inputs
from wamkit.configs.system import storage
from wamkit.configs.system.retry import storage_errors
from wamkit.data_prep import agreement, ledger, shards
from wamkit.data_prep.plan import PreparePlan, make_plan, refuse_other_reading
from wamkit.data_prep.shards import versions
from wamkit.data_prep.shards.gather import gather
from wamkit.data_prep.shards.layout import Skipped, StoredSource
from wamkit.data_prep.shards.repeats import find_repeats
from wamkit.data_prep.shards.staging import StagingArea
from wamkit.data_prep.shards.summary import remark_lines
from wamkit.data_prep.worker import PartJob

log = logging.getLogger(__name__)

SHOWN_NOTES = 10


def check(sources: Sequence[str], out: str, settings: PrepareSettings) -> Inputs:
    """Raises all that can be known to be wrong before encoding. It encodes nothing and writes nothing to `out`."""
    return checked_plan(sources, out, settings).inputs


def checked_plan(sources: Sequence[str], out: str, settings: PrepareSettings) -> PreparePlan:
    if not all([*sources, out]):  # which would mean the working directory
        raise UserError("a source or --out is empty; is a shell variable unset?")
    if storage.is_file(out):
        raise UserError(f"{out} is a file; --out names a folder")
    with storage_errors("read", format_list(sources, 3)):
        plan = make_plan(sources, out, settings)
    shards.check_claim(out, plan.shared_settings)
    for entry in plan.new:
        ledger.check_name(out, entry)
    new = {entry.source.name: entry.source for entry in plan.new}
    for begun in ledger.unfinished_sources(out) if new else ():
        if begun.name in new and begun.key != new[begun.name].key and ledger.has_windows(out, begun):
            refuse_other_reading(begun.details["reading"], new[begun.name], out)
            log.warning(
                "%s has other episodes, instructions or parts than when it was begun: it starts again", begun.name
            )
    return plan


def begin(plan: PreparePlan, share: tuple[int, int] = (0, 1)) -> list[PartJob]:
    """Opens the output, and returns the unfinished parts of share I of N."""
    if plan.new:
        shards.claim(plan.out, plan.shared_settings)
    index, count = share
    jobs = []
    for position, entry in enumerate(plan.new):
        ledger.claim_name(plan.out, entry)
        # A claim ends with its commit, which another job may have made since this one was planned.
        if versions.is_in(versions.newest(plan.out), plan.out, entry.source):
            continue
        ledger.open_source(plan.out, entry)
        # Whose a part is must not depend on what is finished, or on the other sources.
        first = zlib.crc32(entry.source.name.encode())
        missing = shards.missing_parts(plan.out, entry.source)
        jobs += [PartJob(position, part) for part in missing if (first + part.number) % count == index]
    # Until now, another job could still replace the settings.
    shards.check_claim(plan.out, plan.shared_settings)
    return jobs


def finish(plan: PreparePlan) -> shards.ShardManifest:
    sources = list(plan.stored)
    for entry in plan.new:
        ledger.check_unchanged(plan.out, entry)
        source = entry.source
        cut = ledger.count_cut_instructions(plan.out, source)
        sources.append(source.model_copy(update={"details": source.details | {"cut_instructions": cut}}))
    shards.check_claim(plan.out, plan.shared_settings)
    manifest = shards.commit(plan.out, plan.inputs, sources, partial(_review, plan.settings.skip_broken))
    # Only now are these names ours for good, so that nothing removed below can be another job's to commit.
    keys = {source.name: source.key for source in sources}
    for begun in ledger.unfinished_sources(plan.out):
        # An attempt on an earlier state of a source, whose tars would pass for more windows.
        if keys.get(begun.name, begun.key) != begun.key:
            ledger.remove_source(plan.out, begun)
    for name in keys:
        ledger.release_name(plan.out, name)
    return manifest


def _review(skip: bool, stage: StagingArea, earlier: Sequence[StoredSource], new: StoredSource) -> StoredSource:
    """Compares a source with those before it, some of which another job may have added since the plan was made."""
    agreement.check_meanings([stored.source for stored in earlier], [new.source])
    skipped, notes = [], []
    for repeat in find_repeats(stage.url, earlier, new):
        first = repeat.first_source.source
        cause = f"it is the same as {first.name}, {repeat.first_name}"
        # A repeat within one dataset is its author's choice, and a dataset in another order is no copy of the files.
        if first.name == new.source.name or first.details.get("orders", {}) != new.source.details["orders"]:
            notes.append(f"{repeat.name}: {cause}")
        else:
            skipped.append(Skipped(episode=repeat.number, name=repeat.name, cause=cause))
    if skipped and not skip:
        raise UserError(
            f"{len(skipped):,} of the {new.episodes:,} episodes of {new.source.name} would be in {stage.url} twice "
            f"({skipped[0].name}: {skipped[0].cause}); leave one of the two sources out, or only the repeats "
            "with prepare.skip_broken=true, which also leaves out broken episodes"
        )
    new = gather(stage, new.source, skipped) if skipped else new
    return new.model_copy(update={"notes": (*new.notes, *notes)})


def summary(plan: PreparePlan, manifest: shards.ShardManifest) -> str:
    lines = []
    new = {entry.source.name for entry in plan.new}
    for stored in manifest.sources:
        source, details = stored.source, stored.source.details
        kind = "windows" if source.action_dim else "action-free windows"
        cameras = ", ".join(filter(None, details["reading"]["cameras"]))
        lines.append(
            f"{source.name}{'' if source.name in new else ' (already there)'}: {stored.episodes:,} episodes, "
            f"{stored.windows:,} {kind}, {stored.frames / manifest.inputs.fps / 60:,.1f} minutes, from {cameras}"
        )
        counts = {
            "episodes without an instruction": details["without_instruction"],
            f"instructions cut to {manifest.inputs.text_len} tokens": details["cut_instructions"],
            "broken episodes skipped (the manifest lists them)": len(stored.skipped),
        }
        lines += [f"  {what}: {count:,}" for what, count in counts.items() if count]
        lines += [f"  {kind} values were put in the order of the other sources" for kind in details.get("orders", ())]
        lines += remark_lines(details, stored.notes, SHOWN_NOTES)
    total = sum(stored.windows for stored in manifest.sources)
    return "\n".join(
        [*lines, f"{plan.out}: {total:,} windows at {manifest.inputs.fps:g} fps, version {manifest.version}"]
    )
