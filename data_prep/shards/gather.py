"""Gathers a source's finished parts into its index, holding a few parts in memory at a time."""

import base64
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any

import numpy as np

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.data_prep.shards import moments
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

AT_ONCE = 16


def gather(stage: StagingArea, source: Source, without: Sequence[Skipped] = ()) -> StoredSource:
    """Publishes the index of all episodes but those that their parts skipped, and those in `without`."""
    skipped = {entry.episode: entry for entry in without}
    notes = []
    # A pass of its own, since a later stretch can condemn an episode whose start is fine.
    for part in _read_parts(stage.url, source, "windows"):
        notes += part.get("notes", [])
        for entry in part["skipped"]:
            skipped.setdefault(entry["episode"], Skipped(**entry))
    tars: dict[Kind, list[Any]] = {"windows": [], "text": []}
    instructions = 0
    with stage.create("text.bin") as file:
        for part in _read_parts(stage.url, source, "text"):
            tars["text"].append(part["tar"])
            instructions += file.write(base64.b64decode(part["rows"])) // ROWS["text"].itemsize

    def stretches() -> Iterator[tuple[np.ndarray, str, str]]:
        with stage.create("windows.bin") as file:
            for part in _read_parts(stage.url, source, "windows"):
                tars["windows"].append(part["tar"])
                rows = np.frombuffer(base64.b64decode(part["rows"]), ROWS["windows"])
                assert (rows["text"] < instructions).all(), "a window refers to an instruction that was not written"
                file.write(rows[~np.isin(rows["episode"], list(skipped))].tobytes())
                records = np.frombuffer(base64.b64decode(part["episodes"]), source.episode_row)
                yield from zip(records, part["names"], part["tasks"], strict=True)

    names: list[str] = []
    tasks: dict[str, int] = {}
    windows = frames = 0
    with stage.create("episodes.bin") as file:
        for number, group in groupby(stretches(), lambda stretch: int(stretch[0]["number"])):
            records, (name, *_), (task, *_) = zip(*group, strict=True)
            episode = _join(np.array(records))
            if number not in skipped and episode["windows"]:
                episode["task"] = tasks.setdefault(task, len(tasks))
                file.write(episode.tobytes())
                names.append(name)
                windows, frames = windows + int(episode["windows"]), frames + int(episode["frames"])
    if not windows:
        causes = "".join(f"; {entry.name}: {entry.cause}" for entry in list(skipped.values())[:3])
        raise UserError(f"{source.name} has no usable episode{causes}")
    with stage.create("lists.json") as file:
        file.write(json.dumps({"tasks": list(tasks), "episodes": names, "tars": tars}).encode())

    index = {name: stage.checksum(name) for name in ("windows.bin", "text.bin", "episodes.bin", "lists.json")}
    for name in index:
        stage.publish(name, index_path(source.key, name))
    counts = {"episodes": len(names), "windows": windows, "frames": frames, "instructions": instructions}
    kept = tuple(note for number, note in notes if number not in skipped)
    return StoredSource(source=source, **counts, skipped=tuple(skipped.values()), notes=kept, index=index)


def _join(stretches: np.ndarray) -> np.ndarray:
    episode = stretches[:1].reshape(())
    if len(stretches) > 1:
        for name in ("windows", "frames"):
            episode[name] = stretches[name].sum()
        for name in ("action", "state"):
            episode[name] = moments.merge(stretches[name])
    return episode


def _read_parts(url: str, source: Source, kind: Kind) -> Iterator[dict[str, Any]]:
    urls = [storage.join(url, part_path(source.key, part)) for part in source.parts(kind)]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for start in range(0, len(urls), AT_ONCE):
            yield from pool.map(
                lambda part: storage.read_manifest(part, "part", FORMAT_VERSION), urls[start:][:AT_ONCE]
            )
