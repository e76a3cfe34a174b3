"""Checks sources against each other and against the output, and cuts them into parts. It writes nothing."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import NONE, PrepareSettings
from wamkit.configs.spec import Inputs, Tile
from wamkit.data_prep import agreement, shards
from wamkit.data_prep.encoders import identify_encoders
from wamkit.data_prep.parts import OPTIONAL_READING, SourcePlan, plan_source, settings_digest
from wamkit.data_prep.shards.layout import digest
from wamkit.data_prep.shards.versions import FROM_SOURCES
from wamkit.data_prep.sources import FoundSource, find_sources
from wamkit.data_prep.sources.base import SourceReader, match_camera, same_rate
from wamkit.data_prep.sources.clips import ClipsReader
from wamkit.data_prep.sources.episodes import KINDS
from wamkit.data_prep.unused import check_used

log = logging.getLogger(__name__)

MOST_LISTED = 50

Stamps = dict[str, str]


@dataclass(frozen=True)
class PreparePlan:
    out: str
    settings: PrepareSettings
    inputs: Inputs
    stored: list[shards.Source]  # of the sources asked for, those that the output holds already
    new: list[SourcePlan]

    @property
    def shared_settings(self) -> dict[str, Any]:
        return self.inputs.model_dump(mode="json", exclude=FROM_SOURCES)


def make_plan(urls: Sequence[str], out: str, settings: PrepareSettings) -> PreparePlan:
    manifest = shards.latest(out)
    held = {entry.source.name: entry.source for entry in manifest.sources} if manifest else {}
    before = manifest.inputs if manifest else None
    problems: list[str] = []
    found = _identify(find_sources(urls, settings, list(held)), held, out, problems)
    datasets = [dataset for dataset, _ in found]
    changed = {
        d.name for d in datasets if d.name not in held or held[d.name].details["asked"] != settings_digest(d.settings)
    }
    opened = _open(found, held, changed, problems)
    readers = {dataset.name: reader for dataset, reader, _ in opened}
    if not readers:
        _refuse(problems)
    tiles, fps = _tiles(settings, list(readers.values()), before), _frame_rate(list(readers.values()), before)
    values: dict[str, Any] = {}
    for kind in KINDS:
        with _collecting(problems):
            values[f"{kind}_names"] = agreement.match_by_name(kind, readers, before, out)
    plans = {}
    for dataset, reader, stamps in opened:
        with _collecting(problems):
            _check_rate(reader, fps)
        with _collecting(problems):
            plan = plan_source(dataset, reader, stamps, _cameras(reader, tiles), fps or 1, settings.part_windows)
            plans[dataset.name] = plan
            if dataset.name in held:
                refuse_other_reading(held[dataset.name].details["reading"], plan.source, out)
                _refuse_other_order(held[dataset.name], plan.source, out)
    new = [plan for name, plan in plans.items() if name not in held]
    broken = [f"{plan.source.name}, {line}" for plan in new for line in plan.problems]
    if broken and not settings.skip_broken:
        problems += [*broken[:MOST_LISTED], f"broken episodes: {len(broken)}; prepare.skip_broken=true leaves them out"]
    sources = list((held | {name: plan.source for name, plan in plans.items()}).values())
    for kind in KINDS:
        with _collecting(problems):
            values[f"{kind}_dim"] = agreement.common_size(kind, sources)
    _refuse(problems)
    if changed:
        check_used(settings, datasets, sources, changed)
    if new:
        agreement.check_meanings(sources[: len(held)], sources[len(held) :])
        agreement.warn_of_unnamed(sources)

    encoders, text_dim = identify_encoders(settings.encoders)
    text = {"prompt": settings.prompt, "text_len": settings.text_len, "text_dim": text_dim}
    inputs = Inputs.model_validate({"tiles": tiles, "fps": fps, "encoders": encoders, **text, **values})
    return PreparePlan(out, settings, inputs, [held[dataset.name] for dataset in datasets if dataset.name in held], new)


def _identify(
    datasets: Sequence[FoundSource], held: Mapping[str, shards.Source], out: str, problems: list[str]
) -> list[tuple[FoundSource, Stamps]]:
    """Each dataset under the name that the output knows it by, with the stamps of its files."""
    owners = {source.details["content"]: name for name, source in held.items()}
    names = {dataset.name for dataset in datasets}
    found = []
    for dataset in datasets:
        with _collecting(problems):
            content = digest(stamps := dataset.folder.stamps())
            if dataset.name in held and held[dataset.name].details["content"] != content:
                raise UserError(
                    f"{dataset.url} has changed since it was prepared into {out} as {dataset.name}, or is another "
                    "dataset of that name. Prepare it into a new folder (with `make train`, use a new run.dir). Only "
                    "a dataset that shares no episode with the stored one may be added, under another prepare.name"
                )
            if dataset.name not in held and (owner := owners.setdefault(content, dataset.name)) != dataset.name:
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
    held: Mapping[str, shards.Source],
    changed: set[str],
    problems: list[str],
) -> list[tuple[FoundSource, SourceReader, Stamps]]:
    """Those that must be looked at. Stored ones come first, since theirs is the order of the values."""
    opened = []
    for dataset, stamps in sorted(found, key=lambda pair: pair[0].name not in held):
        # Format version 1 recorded no names or ranges, which a new source is compared with.
        if dataset.name in changed or (changed - held.keys() and "profiles" not in held[dataset.name].details):
            with _collecting(problems):
                opened.append((dataset, dataset.open(), stamps))
    return opened


@contextmanager
def _collecting(problems: list[str]) -> Iterator[None]:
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


def refuse_other_reading(before: dict[str, Any], source: shards.Source, out: str) -> None:
    before, now = dict.fromkeys(OPTIONAL_READING) | before, source.details["reading"]
    if changes := [
        f"\n  {key}: {old} there, {now[key]} now" for key, old in before.items() if now.get(key, old) != old
    ]:
        raise UserError(
            f"{out} holds {source.name} with other settings; use those, or another shard folder:{''.join(changes)}"
        )


def _tiles(settings: PrepareSettings, readers: Sequence[SourceReader], before: Inputs | None) -> tuple[Tile, ...]:
    if settings.tiles:
        return settings.tiles
    robots = [reader for reader in readers if not isinstance(reader, ClipsReader)]
    if before:
        names = [tile.camera for tile in before.tiles]
    else:
        names = robots[0].choose_cameras() if robots else list(settings.cameras or readers[0].cameras)
    if not names or len(set(names)) < len(names):
        raise UserError("prepare.cameras must name at least one camera, and each only once")
    height, width = settings.tile_height, settings.tile_width
    return tuple(Tile(camera=name, height=height, width=width, left=i * width) for i, name in enumerate(names))


def _cameras(reader: SourceReader, tiles: Sequence[Tile]) -> dict[str, str | None]:
    """For each tile, the reader's camera that fills it."""
    names, settings = [tile.camera for tile in tiles], reader.settings
    if isinstance(reader, ClipsReader):
        if not (target := match_camera(settings.clip_camera or names[0], names)):
            raise UserError(f"prepare.clip_camera={settings.clip_camera} is no tile; choose from {format_list(names)}")
        return {name: reader.cameras[0] if name == target else None for name in names}
    asked = list(settings.cameras or names)
    if len(asked) > len(names) or set(asked) == {NONE}:
        raise UserError(f"prepare.cameras={','.join(asked)} does not fit the tiles, which are {format_list(names)}")
    asked += [NONE] * (len(names) - len(asked))
    return {name: None if ask == NONE else reader.find_camera(ask) for name, ask in zip(names, asked, strict=True)}


def _frame_rate(readers: Sequence[SourceReader], before: Inputs | None) -> float | None:
    """The output's, or else the robot's, or else the one asked for, or else the clips' own."""
    robots = [reader.fps for reader in readers if not isinstance(reader, ClipsReader)]
    rates = [before.fps if before else None, *robots, *(r.settings.fps for r in readers), *(r.fps for r in readers)]
    return next(filter(None, rates), None)


def _check_rate(reader: SourceReader, fps: float | None) -> None:
    url, given = reader.folder.url, reader.settings.fps
    if fps is None or not (reader.fps or isinstance(reader, ClipsReader)):
        raise UserError(f"{url} states no one frame rate; give the robot's with prepare.fps")
    if reader.fps and not isinstance(reader, ClipsReader) and not same_rate(reader.fps, fps):
        raise UserError(f"{url} runs at {reader.fps:g} fps and the other data at {fps:g}; give it its own --out")
    if given and not same_rate(given, fps):
        raise UserError(
            f"prepare.fps={given:g} for {url}, but the data runs at {fps:g}; leave it out. Demos are never resampled: "
            "for another rate, convert the dataset"
        )
