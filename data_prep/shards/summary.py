"""Describes a shard set, as data and as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wamkit.configs.errors import format_list
from wamkit.configs.spec import MIN_RANGE, Inputs
from wamkit.data_prep.shards import moments
from wamkit.data_prep.shards.layout import ShardManifest, is_format_1
from wamkit.data_prep.shards.reader import ShardSet, SourceIndex

MAX_SHOWN = 20  # tasks and skipped episodes of a source, in the text


def summarize(shards: ShardSet, task_block: int | None = None) -> dict[str, Any]:
    """Returns what `wam inspect --json` prints for `shards`. `task_block` is the setting `data.task_block`."""
    manifest = shards.manifest
    sources = [_summarize_source(index, manifest.inputs, task_block) for index in shards.indexes]
    return {
        "kind": "shards",
        "version": manifest.version,
        **{name: sum(source[name] for source in sources) for name in ("episodes", "windows", "hours", "bytes")},
        "action_free_windows": sum(source["windows"] for source in sources if not source["has_actions"]),
        "skipped_episodes": sum(len(source["skipped"]) for source in sources),
        "action": _ranges(shards, "action", manifest.inputs.action_dim),
        "state": _ranges(shards, "state", manifest.inputs.state_dim),
        "inputs": manifest.inputs.model_dump() | manifest.inputs.window,
        "settings": manifest.settings,
        "sources": sources,
    }


def _summarize_source(index: SourceIndex, inputs: Inputs, task_block: int | None) -> dict[str, Any]:
    source = index.source
    stored = index.stored
    lengths = defaultdict(list)
    for task, length in zip(index.tasks(task_block), index.episodes[["windows", "frames"]].tolist(), strict=True):
        lengths[task].append(length)

    def counts(episodes: int, windows: int, frames: int) -> dict[str, Any]:
        return {"episodes": episodes, "windows": windows, "hours": frames / inputs.fps / 3600}

    tars = index.lists["tars"]["windows"] + index.lists["tars"]["text"]
    tasks = {}
    for task, rows in lengths.items():
        windows, frames = map(sum, zip(*rows, strict=True))
        tasks[task] = counts(len(rows), windows, frames)
    return {
        "name": source.name,
        "key": source.key,
        **counts(stored.episodes, stored.windows, stored.frames),
        "bytes": sum(tar["size"] for tar in tars if tar),
        "instructions": stored.instructions,
        "has_actions": source.action_dim > 0,
        "is_augmented": source.clean_every > 1,
        "copies": source.copies,
        "has_state": source.state_dim > 0,
        "cameras": [tile.camera for tile, filled in zip(inputs.tiles, source.tiles, strict=True) if filled],
        "details": source.details,
        "skipped": [entry.model_dump() for entry in stored.skipped],
        "notes": list(stored.notes),
        "tasks": tasks,
    }


def _ranges(shards: ShardSet, name: str, size: int) -> dict[str, Any]:
    values = moments.statistics([index.episodes[name] for index in shards.indexes], size)
    is_constant = np.subtract(values.max, values.min) < MIN_RANGE
    return {**values.model_dump(), "constant": np.flatnonzero(is_constant).tolist()}


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yields the result of `summarize` as lines of text."""
    inputs = summary["inputs"]
    yield (
        f"Shards, version {summary['version']}: {summary['episodes']:,} episodes, {summary['windows']:,} windows "
        f"({summary['action_free_windows']:,} without actions), {summary['hours']:,.3f} hours, "
        f"{summary['bytes'] / 1e9:,.3f} GB"
    )
    tiles = ", ".join(f"{tile['camera']} {tile['height']}×{tile['width']}" for tile in inputs["tiles"])
    yield f"{inputs['fps']:g} fps; {tiles}; encoders {inputs['encoders']['name']}"
    yield f"a window has {Inputs.model_validate(inputs).describe_window()}"
    for source in summary["sources"]:
        yield from _source_lines(source, inputs)
    for kind in ("action", "state"):
        if summary[kind]["min"]:
            yield from _value_lines(kind, summary[kind], inputs[f"{kind}_names"])


def _source_lines(source: dict[str, Any], inputs: dict[str, Any]) -> Iterator[str]:
    yield f"\n{'episodes':>9} {'windows':>11} {'hours':>9}"
    absent = [name for name in ("actions", "state") if not source[f"has_{name}"]]
    absent += [tile["camera"] for tile in inputs["tiles"] if tile["camera"] not in source["cameras"]]
    remark = f" (no {', no '.join(absent)})" if absent else ""
    yield f"{_format_counts(source)}  {source['name']}{remark}"
    if source["is_augmented"]:
        different = source["windows"] // source["copies"]
        yield f"  augmented: {different:,} windows, with prepare.copies={source['copies']}"
    tasks = [f"{_format_counts(counts)}    {task!r:.100}" for task, counts in source["tasks"].items()]
    yield from _truncated(tasks, "tasks")
    skipped = [f"  skipped {entry['name']}: {entry['cause']}" for entry in source["skipped"]]
    yield from _truncated(skipped, "skipped")
    yield from remark_lines(source["details"], source["notes"], MAX_SHOWN)


def _value_lines(kind: str, values: dict[str, Any], names: Sequence[str]) -> Iterator[str]:
    columns = ("min", "max", "mean", "std")
    yield f"\n{kind:>9}" + "".join(f"{column:>12}" for column in columns)
    for row in range(len(values["min"])):
        numbers = "".join(f"{values[column][row]:12.4g}" for column in columns)
        label = f"  {names[row]}" if names else ""
        note = "  constant" if row in values["constant"] else ""
        yield f"{row:>9}{numbers}{label}{note}"


def remark_lines(details: dict[str, Any], notes: Sequence[str], max_notes: int) -> Iterator[str]:
    """Yields lines about what a source with those `details` left out, and up to `max_notes` of its `notes`."""
    for what, names in details.get("left_out", {}).items():
        yield f"  {what} left out: {format_list(names)}"
    if details.get("format") == "LIBERO" and is_format_1(details):
        yield (
            "  an earlier wamkit stored this source. If it is LIBERO's own HDF5, and not a regenerated copy, "
            "each chunk starts with an action already taken: prepare it into a new folder"
        )
    yield from (f"  {note}" for note in notes[:max_notes])
    if notes[max_notes:]:
        yield f"  and {len(notes) - max_notes:,} more notes; `wam inspect --json` lists all"


def training_warnings(manifest: ShardManifest) -> Iterator[str]:
    """Yields warnings about the sources in `manifest`, since who trains may not be who prepared them."""
    for stored in manifest.sources:
        if lines := list(remark_lines(stored.source.details | {"left_out": {}}, stored.notes, 3)):
            yield "\n".join([f"In {stored.source.name}:", *lines])
    sources = [stored.source for stored in manifest.sources]
    old = [source.name for source in sources if source.action_dim and is_format_1(source.details)]
    if len(old) > 1:
        yield (
            f"An earlier wamkit stored {format_list(old)} without comparing their values' names or units. "
            "If those may differ, prepare them into a new folder."
        )


def _format_counts(counts: dict[str, Any]) -> str:
    return f"{counts['episodes']:9,} {counts['windows']:11,} {counts['hours']:9.3f}"


def _truncated(lines: list[str], what: str) -> list[str]:
    if len(lines) <= MAX_SHOWN:
        return lines
    return [*lines[:MAX_SHOWN], f"  and {len(lines) - MAX_SHOWN:,} more {what}; --json lists all"]
