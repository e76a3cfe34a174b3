"""Checks sources against each other and against the output, and cuts them into parts. It writes nothing."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.spec import Inputs
from wamkit.data_prep import agreement, shards
from wamkit.data_prep.cameras import assign_cameras, check_frame_rate, choose_frame_rate, choose_tiles
from wamkit.data_prep.changes import check_same_dataset
from wamkit.data_prep.encoders import identify_encoders
from wamkit.data_prep.parts import OPTIONAL_READING, WINDOW_DEFAULTS, SourcePlan, plan_source, settings_digest
from wamkit.data_prep.shards.facts import has_facts
from wamkit.data_prep.shards.layout import digest
from wamkit.data_prep.shards.versions import FROM_SOURCES
from wamkit.data_prep.sources import FoundSource
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.episodes import KINDS
from wamkit.data_prep.unused import check_used

log = logging.getLogger(__name__)

MAX_LISTED = 50

Stamps = dict[str, str]


@dataclass(frozen=True)
class PreparePlan:
    """What one `wam prepare` command has to do. It is sent to each process that encodes."""

    out: str
    settings: PrepareSettings
    inputs: Inputs
    stored: list[shards.Source]  # of the sources asked for, those that the output holds already, as they are now
    new: list[SourcePlan]  # the others, which are new or have changed
    without_facts: list[FoundSource]  # those of `stored` that were prepared before their episodes' facts were recorded

    @property
    def shared_settings(self) -> dict[str, Any]:
        """The settings that every source of the output must share."""
        return self.inputs.model_dump(mode="json", exclude=FROM_SOURCES)


def make_plan(datasets: Sequence[FoundSource], out: str, settings: PrepareSettings, check_unused: bool) -> PreparePlan:
    """Plans how to add `datasets` to the shard set `out`. With `check_unused`, each of `settings` must apply to one.

    Raises:
        UserError: It lists together all the problems that can be found without decoding.
    """
    manifest = shards.latest(out)
    entries = {entry.source.name: entry for entry in manifest.sources} if manifest else {}
    stored = {name: entry.source for name, entry in entries.items()}
    stored_inputs = manifest.inputs if manifest else None
    problems: list[str] = []
    found = _identify(datasets, stored, out, problems)
    datasets = [dataset for dataset, _ in found]
    changed = {dataset.name for dataset, stamps in found if _is_new_or_changed(dataset, stamps, stored)}
    opened = _open(found, stored, changed, problems)
    readers = {dataset.name: reader for dataset, reader, _ in opened}
    if not readers:
        _refuse(problems)

    tiles = choose_tiles(settings, list(readers.values()), stored_inputs)
    fps = choose_frame_rate(list(readers.values()), stored_inputs)
    values: dict[str, Any] = {}
    for kind in KINDS:
        with _collecting(problems):
            values[f"{kind}_names"] = agreement.match_by_name(kind, readers, stored_inputs, out)
    plans = {}
    for dataset, reader, stamps in opened:
        with _collecting(problems):
            check_frame_rate(reader, fps)
        with _collecting(problems):
            plan = plan_source(dataset, reader, stamps, assign_cameras(reader, tiles), fps or 1, settings.part_windows)
            plans[dataset.name] = _compare(plan, entries[dataset.name], out) if dataset.name in stored else plan
    new = [plan for name, plan in plans.items() if name not in stored or plan.replaces]
    if not settings.skip_broken:
        problems += _broken_episodes(new)
    sources = list((stored | {name: plan.source for name, plan in plans.items()}).values())
    for kind in KINDS:
        with _collecting(problems):
            values[f"{kind}_dim"] = agreement.common_size(kind, sources)
    _refuse(problems)

    if changed and check_unused:
        check_used(settings, datasets, sources, changed)
    kept = stored.keys() - {plan.source.name for plan in new}
    if new:
        agreement.check_meanings([source for source in sources if source.name in kept], [plan.source for plan in new])
        agreement.warn_of_unnamed(sources)
    encoders, text_dim = identify_encoders(settings.encoders)
    text = {"prompt": settings.prompt, "text_len": settings.text_len, "text_dim": text_dim}
    values |= settings.window
    inputs = Inputs.model_validate({"tiles": tiles, "fps": fps, "encoders": encoders, **text, **values})
    already_stored = [stored[dataset.name] for dataset in datasets if dataset.name in kept]
    without_facts = [item for item in datasets if item.name in kept and not has_facts(out, stored[item.name])]
    return PreparePlan(out, settings, inputs, already_stored, new, without_facts)


def _is_new_or_changed(dataset: FoundSource, stamps: Stamps, stored: Mapping[str, shards.Source]) -> bool:
    details = stored[dataset.name].details if dataset.name in stored else {}
    return (details.get("asked"), details.get("content")) != (settings_digest(dataset.settings), digest(stamps))


def _compare(plan: SourcePlan, stored: shards.StoredSource, out: str) -> SourcePlan:
    """Returns `plan`, as the next version of `stored` if its files or its instruction have changed."""
    old = stored.source.details
    now = plan.source.details
    reading = old["reading"]
    # A setting that was only forgotten must not leave episodes without their instruction.
    if not now["without_instruction"]:
        reading = reading | {"instruction": now["reading"]["instruction"]}
    refuse_other_reading(reading, plan.source, out)
    _refuse_other_order(stored.source, plan.source, out)
    if (old["content"], old["reading"]) == (now["content"], reading):
        return plan
    plan = plan.replacing(stored)
    check_same_dataset(plan, stored, out)
    return plan


def _broken_episodes(plans: Sequence[SourcePlan]) -> list[str]:
    """Returns the lines of the error about the broken episodes of `plans`, if they have any."""
    broken = [f"{plan.source.name}, {line}" for plan in plans for line in plan.problems]
    if not broken:
        return []
    return [*broken[:MAX_LISTED], f"broken episodes: {len(broken)}; prepare.skip_broken=true leaves them out"]


def _identify(
    datasets: Sequence[FoundSource], stored: Mapping[str, shards.Source], out: str, problems: list[str]
) -> list[tuple[FoundSource, Stamps]]:
    """Returns each dataset under the name that the output knows it by, with the stamps of its files."""
    owners = {source.details["content"]: name for name, source in stored.items()}
    names = {dataset.name for dataset in datasets}
    found = []
    for dataset in datasets:
        with _collecting(problems):
            stamps = dataset.folder.stamps()
            content = digest(stamps)
            owner = owners.setdefault(content, dataset.name)
            is_unchanged = dataset.name in stored and stored[dataset.name].details["content"] == content
            if not is_unchanged and owner != dataset.name:
                if owner in names or dataset.settings.name:
                    raise UserError(
                        f"{dataset.url} has the same files as {owner}; shards hold an episode once, so leave it out"
                    )
                # A default name depends on what a source is found with: `train` alone is `a/train` beside `b/train`.
                log.info("%s is there already, as %s", dataset.url, owner)
                dataset = replace(dataset, name=owner)
                names.add(owner)
            found.append((dataset, stamps))
    return found


def _open(
    found: Sequence[tuple[FoundSource, Stamps]],
    stored: Mapping[str, shards.Source],
    changed: set[str],
    problems: list[str],
) -> list[tuple[FoundSource, SourceReader, Stamps]]:
    """Opens the datasets that must be read. Stored ones come first, since they set the order of the values."""
    has_new = bool(changed - stored.keys())
    opened = []
    for dataset, stamps in sorted(found, key=lambda pair: pair[0].name not in stored):
        # Format version 1 recorded no names or ranges, which a new source is compared with.
        if dataset.name in changed or (has_new and shards.is_format_1(stored[dataset.name].details)):
            with _collecting(problems):
                opened.append((dataset, dataset.open(), stamps))
    return opened


@contextmanager
def _collecting(problems: list[str]) -> Iterator[None]:
    """Appends a `UserError` of the block to `problems`, so that all can be reported together."""
    try:
        yield
    except UserError as error:
        problems.append(str(error))


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def _refuse_other_order(stored: shards.Source, source: shards.Source, out: str) -> None:
    if stored.details.get("orders", {}) != source.details["orders"]:
        raise UserError(
            f"{out} holds the values of {source.name} in another order than their names ask for; "
            "prepare all of its sources into a new folder"
        )


def refuse_other_reading(stored_reading: dict[str, Any], source: shards.Source, out: str) -> None:
    """Refuses `source` if it is now read with other choices than `out` has in `stored_reading`."""
    reading = WINDOW_DEFAULTS | source.details["reading"]
    changes = ""
    for key, old in (dict.fromkeys(OPTIONAL_READING) | WINDOW_DEFAULTS | stored_reading).items():
        if reading.get(key, old) != old:
            changes += f"\n  {key}: {old} there, {reading[key]} now"
    if changes:
        raise UserError(f"{out} holds {source.name} with other settings; use those, or another shard folder:{changes}")
