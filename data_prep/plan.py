"""Checks sources against each other and against the output, and cuts them into parts. It writes nothing."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from wamkit.configs.errors import UserError, some
from wamkit.configs.prepare import NONE, PrepareSettings
from wamkit.configs.spec import Inputs, Tile
from wamkit.data_prep import shards
from wamkit.data_prep.encoders import identify_encoders
from wamkit.data_prep.parts import SourcePlan, plan_source
from wamkit.data_prep.shards.layout import digest
from wamkit.data_prep.sources import Dataset, find_datasets
from wamkit.data_prep.sources.base import Reader, match_camera, same_rate
from wamkit.data_prep.sources.clips import Clips

log = logging.getLogger(__name__)

MOST_LISTED = 50


@dataclass(frozen=True)
class Plan:
    out: str
    settings: PrepareSettings
    inputs: Inputs
    stored: list[shards.Source]  # of the sources asked for, those that the output holds already
    new: list[SourcePlan]

    @property
    def shared_settings(self) -> dict[str, Any]:
        return self.inputs.model_dump(mode="json", exclude={"action_dim", "state_dim"})


def make_plan(urls: Sequence[str], out: str, settings: PrepareSettings) -> Plan:
    manifest = shards.latest(out)
    held = {entry.source.name: entry.source for entry in manifest.sources} if manifest else {}
    problems: list[str] = []
    stored, opened = [], []
    datasets = find_datasets(urls, settings, list(held))
    names = {dataset.name for dataset in datasets}
    # A default name depends on what a source is found with: `train` alone is `a/train` beside `b/train`.
    earlier_names = {source.details["content"]: name for name, source in held.items() if name not in names}
    for dataset in datasets:
        with _collecting(problems):
            content = digest(stamps := dataset.folder.stamps())
            if content in earlier_names and dataset.name not in held and not dataset.settings.name:
                log.info("%s is there already, as %s", dataset.url, earlier_names[content])
                dataset = replace(dataset, name=earlier_names[content])
            if _is_unchanged(dataset, content, held.get(dataset.name), out):
                stored.append(held[dataset.name])
            else:
                opened.append((dataset, dataset.open(), stamps))
    readers = [reader for _, reader, _ in opened]
    if not readers:
        _refuse(problems)
    before = manifest.inputs if manifest else None
    tiles, fps = _tiles(settings, readers, before), _frame_rate(readers, before)
    plans = []
    for dataset, reader, stamps in opened:
        with _collecting(problems):
            _check_rate(reader, fps)
        with _collecting(problems):
            plan = plan_source(dataset, reader, stamps, _cameras(reader, tiles), fps or 1, settings.part_windows)
            plans.append(plan)
            if dataset.name in held:
                refuse_other_reading(held[dataset.name].details["reading"], plan.source, out)
    broken = [f"{plan.source.name}, {line}" for plan in plans if plan.source.name not in held for line in plan.problems]
    if broken and not settings.skip_broken:
        problems += [*broken[:MOST_LISTED], f"broken episodes: {len(broken)}; prepare.skip_broken=true leaves them out"]
    sizes = {}
    for kind in ("action_dim", "state_dim"):
        with _collecting(problems):
            sizes[kind] = _size(kind, [*held.values(), *(plan.source for plan in plans)])
    _refuse(problems)

    encoders, text_dim = identify_encoders(settings.encoders)
    text = {"prompt": settings.prompt, "text_len": settings.text_len, "text_dim": text_dim}
    inputs = Inputs.model_validate({"tiles": tiles, "fps": fps, "encoders": encoders, **text, **sizes})
    stored += [held[plan.source.name] for plan in plans if plan.source.name in held]
    new = [plan for plan in plans if plan.source.name not in held]
    _warn_of_copies([*held.values(), *(plan.source for plan in new)], len(held))
    return Plan(out, settings, inputs, stored, new)


@contextmanager
def _collecting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        problems.append(str(error))


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def _is_unchanged(dataset: Dataset, content: str, held: shards.Source | None, out: str) -> bool:
    if held and held.details["content"] != content:
        raise UserError(
            f"{dataset.url} has changed since it was prepared into {out} as {dataset.name}, or is another dataset of "
            "that name; use another folder for the shards (with `make train`, move the run's folder away), "
            "or add it under another prepare.name"
        )
    return held is not None and held.details["asked"] == digest(dataset.settings.model_dump())


def refuse_other_reading(before: dict[str, Any], source: shards.Source, out: str) -> None:
    now = source.details["reading"]
    if changes := [
        f"\n  {key}: {old} there, {now[key]} now" for key, old in before.items() if now.get(key, old) != old
    ]:
        raise UserError(
            f"{out} holds {source.name} with other settings; use those, or another shard folder:{''.join(changes)}"
        )


def _warn_of_copies(sources: Sequence[shards.Source], first_new: int) -> None:
    names: dict[str, str] = {}
    for position, source in enumerate(sources):
        first = names.setdefault(source.details["content"], source.name)
        if first != source.name and position >= first_new:
            log.warning("%s has the same files as %s: training will see them twice", source.name, first)


def _tiles(settings: PrepareSettings, readers: Sequence[Reader], before: Inputs | None) -> tuple[Tile, ...]:
    if settings.tiles:
        return settings.tiles
    robots = [reader for reader in readers if not isinstance(reader, Clips)]
    if before:
        names = [tile.camera for tile in before.tiles]
    else:
        names = robots[0].choose_cameras() if robots else list(settings.cameras or readers[0].cameras)
    if not names or len(set(names)) < len(names):
        raise UserError("prepare.cameras must name at least one camera, and each only once")
    height, width = settings.tile_height, settings.tile_width
    return tuple(Tile(camera=name, height=height, width=width, left=i * width) for i, name in enumerate(names))


def _cameras(reader: Reader, tiles: Sequence[Tile]) -> dict[str, str | None]:
    """For each tile, the reader's camera that fills it."""
    names, settings = [tile.camera for tile in tiles], reader.settings
    if isinstance(reader, Clips):
        if not (target := match_camera(settings.clip_camera or names[0], names)):
            raise UserError(f"prepare.clip_camera={settings.clip_camera} is no tile; choose from {some(names)}")
        return {name: reader.cameras[0] if name == target else None for name in names}
    asked = list(settings.cameras or names)
    if len(asked) > len(names) or set(asked) == {NONE}:
        raise UserError(f"prepare.cameras={','.join(asked)} does not fit the tiles, which are {some(names)}")
    asked += [NONE] * (len(names) - len(asked))
    return {name: None if ask == NONE else reader.find_camera(ask) for name, ask in zip(names, asked, strict=True)}


def _frame_rate(readers: Sequence[Reader], before: Inputs | None) -> float | None:
    """The output's, or else the robot's, or else the one asked for, or else the clips' own."""
    robots = [reader.fps for reader in readers if not isinstance(reader, Clips)]
    rates = [before.fps if before else None, *robots, *(r.settings.fps for r in readers), *(r.fps for r in readers)]
    return next(filter(None, rates), None)


def _check_rate(reader: Reader, fps: float | None) -> None:
    url, given = reader.folder.url, reader.settings.fps
    if fps is None or not (reader.fps or isinstance(reader, Clips)):
        raise UserError(f"{url} states no one frame rate; give the robot's with prepare.fps")
    if reader.fps and not isinstance(reader, Clips) and not same_rate(reader.fps, fps):
        raise UserError(f"{url} runs at {reader.fps:g} fps and the other data at {fps:g}; give it its own --out")
    if given and not same_rate(given, fps):
        raise UserError(f"prepare.fps={given:g} for {url}, but the data runs at {fps:g}; leave it out, or use a stride")


def _size(kind: str, sources: Sequence[shards.Source]) -> int:
    sizes = {getattr(source, kind): source.name for source in sources if getattr(source, kind)}
    if len(sizes) > 1:
        what = kind.removesuffix("_dim")
        listing = some(f"{name} has {size}" for size, name in sizes.items())
        raise UserError(
            f"the sources differ in {what} values ({listing}); choose with prepare.{what}, or set it to none"
        )
    return next(iter(sizes), 0)
