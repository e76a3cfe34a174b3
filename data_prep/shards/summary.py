"""What a shard set holds, as data and as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wamkit.configs.errors import format_list
from wamkit.configs.spec import MIN_RANGE, Inputs
from wamkit.data_prep.shards import moments
from wamkit.data_prep.shards.layout import ShardManifest
from wamkit.data_prep.shards.reader import ShardSet, SourceIndex

SHOWN = 20  # tasks and skipped episodes of a source, in the text


def summarize(shards: ShardSet, task_block: int | None = None) -> dict[str, Any]:
    manifest = shards.manifest
    sources = [_source(index, manifest.inputs, task_block) for index in shards.indexes]
    return {
        "kind": "shards",
        "version": manifest.version,
        **{name: sum(source[name] for source in sources) for name in ("episodes", "windows", "hours", "bytes")},
        "action_free_windows": sum(source["windows"] for source in sources if not source["has_actions"]),
        "skipped_episodes": sum(len(source["skipped"]) for source in sources),
        "action": _ranges(shards, "action", manifest.inputs.action_dim),
        "state": _ranges(shards, "state", manifest.inputs.state_dim),
        "inputs": manifest.inputs.model_dump(),
        "settings": manifest.settings,
        "sources": sources,
    }


def _source(index: SourceIndex, inputs: Inputs, task_block: int | None) -> dict[str, Any]:
    source, stored = index.source, index.stored
    lengths = defaultdict(list)
    for task, length in zip(index.tasks(task_block), index.episodes[["windows", "frames"]].tolist(), strict=True):
        lengths[task].append(length)

    def counts(episodes: int, windows: int, frames: int) -> dict[str, Any]:
        return {"episodes": episodes, "windows": windows, "hours": frames / inputs.fps / 3600}

    return {
        "name": source.name,
        **counts(stored.episodes, stored.windows, stored.frames),
        "bytes": sum(tar["size"] for tars in index.lists["tars"].values() for tar in tars if tar),
        "instructions": stored.instructions,
        "has_actions": source.action_dim > 0,
        "has_state": source.state_dim > 0,
        "cameras": [tile.camera for tile, filled in zip(inputs.tiles, source.tiles, strict=True) if filled],
        "details": source.details,
        "skipped": [entry.model_dump() for entry in stored.skipped],
        "notes": list(stored.notes),
        "tasks": {task: counts(len(rows), *map(sum, zip(*rows, strict=True))) for task, rows in lengths.items()},
    }


def _ranges(shards: ShardSet, name: str, size: int) -> dict[str, Any]:
    values = moments.statistics([index.episodes[name] for index in shards.indexes], size)
    return {**values.model_dump(), "constant": np.flatnonzero(np.subtract(values.max, values.min) < MIN_RANGE).tolist()}


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    inputs = summary["inputs"]
    yield (
        f"Shards, version {summary['version']}: {summary['episodes']:,} episodes, {summary['windows']:,} windows "
        f"({summary['action_free_windows']:,} without actions), {summary['hours']:,.3f} hours, "
        f"{summary['bytes'] / 1e9:,.3f} GB"
    )
    tiles = ", ".join(f"{tile['camera']} {tile['height']}×{tile['width']}" for tile in inputs["tiles"])
    yield f"{inputs['fps']:g} fps; {tiles}; encoders {inputs['encoders']['name']}"
    for source in summary["sources"]:
        yield f"\n{'episodes':>9} {'windows':>11} {'hours':>9}"
        absent = [name for name in ("actions", "state") if not source[f"has_{name}"]]
        absent += [tile["camera"] for tile in inputs["tiles"] if tile["camera"] not in source["cameras"]]
        yield f"{_counts(source)}  {source['name']}" + (f" (no {', no '.join(absent)})" if absent else "")
        tasks = [f"{_counts(counts)}    {task!r:.100}" for task, counts in source["tasks"].items()]
        yield from _first(tasks, "tasks")
        yield from _first([f"  skipped {entry['name']}: {entry['cause']}" for entry in source["skipped"]], "skipped")
        yield from remark_lines(source["details"], source["notes"], SHOWN)
    for name in ("action", "state"):
        if (values := summary[name])["min"]:
            columns = ("min", "max", "mean", "std")
            yield f"\n{name:>9}" + "".join(f"{column:>12}" for column in columns)
            for row in range(len(values["min"])):
                note = "  constant" if row in values["constant"] else ""
                label = f"  {names[row]}" if (names := inputs[f"{name}_names"]) else ""
                yield f"{row:>9}" + "".join(f"{values[column][row]:12.4g}" for column in columns) + label + note


def remark_lines(details: dict[str, Any], notes: Sequence[str], most: int) -> Iterator[str]:
    """What was left out of a source, and the first of the notes on its episodes."""
    for what, names in details.get("left_out", {}).items():
        yield f"  {what} left out: {format_list(names)}"
    if details.get("format") == "LIBERO" and "profiles" not in details:
        yield (
            "  an earlier wamkit stored this source. If it is LIBERO's own HDF5, and not a regenerated copy, "
            "each chunk starts with an action already taken: prepare it into a new folder"
        )
    yield from (f"  {note}" for note in notes[:most])
    if notes[most:]:
        yield f"  and {len(notes) - most:,} more notes; `wam inspect --json` lists all"


def training_warnings(manifest: ShardManifest) -> Iterator[str]:
    """What whoever trains on these shards should know, even if someone else has prepared them."""
    for stored in manifest.sources:
        if lines := list(remark_lines(stored.source.details | {"left_out": {}}, stored.notes, 3)):
            yield "\n".join([f"In {stored.source.name}:", *lines])
    sources = [stored.source for stored in manifest.sources]
    if len(old := [s.name for s in sources if s.action_dim and "profiles" not in s.details]) > 1:
        yield (
            f"An earlier wamkit stored {format_list(old)} without comparing their values' names or units. "
            "If those may differ, prepare them into a new folder."
        )


def _counts(counts: dict[str, Any]) -> str:
    return f"{counts['episodes']:9,} {counts['windows']:11,} {counts['hours']:9.3f}"


def _first(lines: list[str], what: str) -> list[str]:
    return lines[:SHOWN] + ([f"  and {len(lines) - SHOWN:,} more {what}; --json lists all"] if lines[SHOWN:] else [])
