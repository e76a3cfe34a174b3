"""Gathers a source's finished parts into its index, holding a few parts in memory at a time."""

import base64
import json
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.data_prep.shards import moments
from wamkit.data_prep.shards.facts import EpisodeFacts, write_facts
from wamkit.data_prep.shards.layout import (
    FORMAT_VERSION,
    ROWS,
    Kind,
    Skipped,
    Source,
    StoredSource,
    index_path,
    part_path,
)
from wamkit.data_prep.shards.staging import StagingArea

PARTS_AT_ONCE = 16

_SegmentRecord = tuple[np.ndarray, str, str]  # a row of episodes.bin, the episode's name and its task


def gather(stage: StagingArea, source: Source, without: Sequence[Skipped] = ()) -> StoredSource:
    """Publishes the index of `source` through `stage`, and returns the source's entry for the manifest.

    The index leaves out the episodes that the parts skipped, and those in `without`.
    """
    skipped = {entry.episode: entry for entry in without}
    notes = []
    facts: dict[int, EpisodeFacts] = {}
    # This is a pass of its own, since a later part can find an episode broken whose start is fine.
    for part in _read_parts(stage.url, source, "windows"):
        notes += part.get("notes", [])
        facts |= {number: EpisodeFacts(*fields) for number, fields in part.get("facts", [])}
        for entry in part["skipped"]:
            skipped.setdefault(entry["episode"], Skipped(**entry))
    lists: dict[str, Any] = {"tasks": [], "episodes": [], "tars": {"windows": [], "text": []}}
    instructions = _write_text(stage, source, lists)
    segments = _write_windows(stage, source, list(skipped), instructions, lists)
    windows, frames = _write_episodes(stage, segments, skipped, lists)
    if not windows:
        causes = "".join(f"; {entry.name}: {entry.cause}" for entry in list(skipped.values())[:3])
        raise UserError(f"{source.name} has no usable episode{causes}")
    with stage.create("lists.json") as file:
        file.write(json.dumps(lists).encode())

    index = {name: stage.checksum(name) for name in ("windows.bin", "text.bin", "episodes.bin", "lists.json")}
    for name in index:
        stage.publish(name, index_path(source.key, name))
    facts = {number: entry for number, entry in facts.items() if number not in skipped}
    if len(facts) == len(lists["episodes"]):  # Parts that an earlier release finished have none.
        write_facts(stage, source, facts)
    return StoredSource(
        source=source,
        episodes=len(lists["episodes"]),
        windows=windows,
        frames=frames,
        instructions=instructions,
        skipped=tuple(skipped.values()),
        notes=tuple(note for number, note in notes if number not in skipped),
        index=index,
    )


def _write_text(stage: StagingArea, source: Source, lists: dict[str, Any]) -> int:
    """Writes text.bin, adds the tars to `lists`, and returns the number of instructions."""
    instructions = 0
    with stage.create("text.bin") as file:
        for part in _read_parts(stage.url, source, "text"):
            lists["tars"]["text"].append(part["tar"])
            instructions += file.write(base64.b64decode(part["rows"])) // ROWS["text"].itemsize
    return instructions


def _write_windows(
    stage: StagingArea, source: Source, skipped: list[int], instructions: int, lists: dict[str, Any]
) -> Iterator[_SegmentRecord]:
    """Writes windows.bin and adds the tars to `lists`, while it yields the segments of episodes in each part."""
    with stage.create("windows.bin") as file:
        for part in _read_parts(stage.url, source, "windows"):
            lists["tars"]["windows"].append(part["tar"])
            rows = np.frombuffer(base64.b64decode(part["rows"]), ROWS["windows"])
            assert (rows["text"] < instructions).all(), "a window refers to an instruction that was not written"
            file.write(rows[~np.isin(rows["episode"], skipped)].tobytes())
            records = np.frombuffer(base64.b64decode(part["episodes"]), source.episode_row)
            yield from zip(records, part["names"], part["tasks"], strict=True)


def _write_episodes(
    stage: StagingArea, segments: Iterator[_SegmentRecord], skipped: Container[int], lists: dict[str, Any]
) -> tuple[int, int]:
    """Writes episodes.bin, adds the episodes' names and tasks to `lists`, and returns their windows and frames."""
    task_numbers: dict[str, int] = {}
    windows = frames = 0
    with stage.create("episodes.bin") as file:
        for number, group in groupby(segments, lambda segment: int(segment[0]["number"])):
            records, names, tasks = zip(*group, strict=True)
            episode = _join_segments(np.array(records))
            if number not in skipped and episode["windows"]:
                episode["task"] = task_numbers.setdefault(tasks[0], len(task_numbers))
                file.write(episode.tobytes())
                lists["episodes"].append(names[0])
                windows += int(episode["windows"])
                frames += int(episode["frames"])
    lists["tasks"] = list(task_numbers)
    return windows, frames


def _join_segments(segments: np.ndarray) -> np.ndarray:
    episode = segments[:1].reshape(())
    if len(segments) > 1:
        for name in ("windows", "frames"):
            episode[name] = segments[name].sum()
        for name in ("action", "state"):
            episode[name] = moments.merge(segments[name])
    return episode


def _read_parts(url: str, source: Source, kind: Kind) -> Iterator[dict[str, Any]]:
    urls = [storage.join(url, part_path(source.key, part)) for part in source.parts(kind)]
    read = partial(storage.read_manifest, kind="part", version=FORMAT_VERSION)
    with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
        for start in range(0, len(urls), PARTS_AT_ONCE):
            yield from pool.map(read, urls[start : start + PARTS_AT_ONCE])
