"""Writes one part of a source: a tar, then the manifest that marks it finished. The same input gives the same bytes."""

import base64
import json
import tarfile
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from wamkit.configs.system import storage
from wamkit.data_prep.shards import moments
from wamkit.data_prep.shards.facts import EpisodeFacts
from wamkit.data_prep.shards.layout import ROWS, EpisodeRecord, Part, Source, part_path, tar_path, window_key
from wamkit.data_prep.shards.staging import StagingArea


def missing_parts(url: str, source: Source) -> list[Part]:
    """Returns the parts of `source` that are not yet finished at `url`."""
    key = source.key
    folder = part_path(key, Part("text", 0)).rpartition("/")[0]
    finished = {f"{folder}/{name}" for name in storage.list_names(storage.join(url, folder))}
    return [part for part in source.parts("windows") + source.parts("text") if part_path(key, part) not in finished]


def _to_base64(rows: np.ndarray) -> str:
    return base64.b64encode(rows.tobytes()).decode()


@lru_cache(maxsize=256)
def _header(signature: tuple[tuple[str, torch.dtype, torch.Size], ...]) -> tuple[bytes, list[str]]:
    """Returns the safetensors header for tensors of that `signature`, and the order in which their bytes follow it."""
    blank = safetensors.torch.save({name: torch.zeros(shape, dtype=dtype) for name, dtype, shape in signature})
    header = blank[: 8 + int.from_bytes(blank[:8], "little")]
    entries = json.loads(header[8:])
    return header, sorted(entries, key=lambda name: entries[name]["data_offsets"])


def _serialize(tensors: dict[str, Tensor]) -> np.ndarray:
    """Returns, for each row of `tensors`, the bytes of `safetensors.torch.save`, whose checks are slow by row."""
    header, order = _header(tuple((name, tensor.dtype, tensor.shape[1:]) for name, tensor in tensors.items()))
    columns = [tensors[name].contiguous().flatten(1).view(torch.uint8).numpy() for name in order]
    headers = np.broadcast_to(np.frombuffer(header, np.uint8), (len(columns[0]), len(header)))
    return np.concatenate([headers, *columns], 1)


class _PartWriter:
    def __init__(self, url: str, source: Source, part: Part) -> None:
        self._source = source
        self._key = source.key
        self._part = part
        self._stage = StagingArea(url, self._key)
        self._tar = self._stage.create("tar")
        self._rows: list[tuple[int, ...]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._tar.closed:
            self._tar.close()
            self._stage.close()

    def close(self) -> Callable[[], None]:
        """Ends the part, and returns its upload. The part is finished once that has run, in any thread."""
        self._tar.write(bytes(2 * tarfile.BLOCKSIZE))
        self._tar.close()
        return self._upload

    def _upload(self) -> None:
        try:
            tar = None
            if self._rows:
                tar = self._stage.checksum("tar").model_dump()
                self._stage.publish("tar", tar_path(self._key, self._part))
            content = {"tar": tar, **self._details(), "rows": _to_base64(np.array(self._rows, ROWS[self._part.kind]))}
            self._stage.publish_manifest(part_path(self._key, self._part), "part", content)
        finally:
            self._stage.close()

    def _details(self) -> dict[str, Any]:
        return {}

    def _add(self, key: str, data: memoryview, label: dict[str, Any], *columns: int) -> None:
        offset = self._write_member(f"{key}.safetensors", data)
        self._write_member(f"{key}.json", json.dumps(label).encode())
        self._rows.append((offset, len(data), zlib.crc32(data), self._part.number, *columns))

    def _write_member(self, name: str, data: bytes | memoryview) -> int:
        header = tarfile.TarInfo(name)
        header.size = len(data)
        self._tar.write(header.tobuf(tarfile.USTAR_FORMAT))
        offset = self._tar.tell()
        self._tar.write(data)
        self._tar.write(bytes(-len(data) % tarfile.BLOCKSIZE))
        return offset


class TextWriter(_PartWriter):
    """Writes text part `number` of `source` to `url`. Instructions are numbered in order through the parts."""

    def __init__(self, url: str, source: Source, number: int) -> None:
        super().__init__(url, source, Part("text", number))

    def add(self, instruction: str, embedding: Tensor) -> None:
        """Appends an `instruction` with its unpadded `embedding`."""
        key = f"{self._key}-{self._part.number:06d}-{len(self._rows):06d}"
        self._add(key, _serialize({"embedding": embedding[None]})[0].data, {"instruction": instruction})


class WindowWriter(_PartWriter):
    """Writes window part `number` of `source` to `url`: whole episodes or a segment of one, in ascending order."""

    def __init__(self, url: str, source: Source, number: int) -> None:
        super().__init__(url, source, Part("windows", number))
        self._episodes: list[EpisodeRecord] = []
        self._records: list[np.ndarray] = []
        self._skipped: list[dict[str, Any]] = []
        self._notes: list[tuple[int, str]] = []
        self._facts: list[tuple[int, EpisodeFacts]] = []
        self._begun_at: tuple[int, int] | None = None  # the tar's size and the number of rows at `begin`

    def begin(
        self, episode: EpisodeRecord, frames: int, actions: np.ndarray | None = None, state: np.ndarray | None = None
    ) -> None:
        """Starts an `episode`, or a segment of one. `actions` and `state` have a row for each of its `frames`."""
        record = np.zeros((), self._source.episode_row)
        record["number"] = episode.number
        record["frames"] = frames
        for name, values in (("action", actions), ("state", state)):
            if record[name]["mean"].size:
                assert values is not None, f"{self._source.name} was declared with {name} values"
                record[name] = moments.measure(values)
        self._episodes.append(episode)
        self._records.append(record)
        self._begun_at = (self._tar.tell(), len(self._rows))

    def add(self, frame: int, instruction: str, text: int, tensors: dict[str, Tensor]) -> None:
        """Appends the window at `frame` of the current episode. `text` is the number of its `instruction`."""
        self.add_many([(frame, instruction, text)], {name: tensor[None] for name, tensor in tensors.items()})

    def add_many(self, windows: Sequence[tuple[int, str, int]], tensors: dict[str, Tensor]) -> None:
        """Appends `windows`, each a (frame, instruction, text) as for `add`, with one row of `tensors` each."""
        episode = int(self._episodes[-1].number)
        for (frame, instruction, text), row in zip(windows, _serialize(tensors), strict=True):
            label = {"source": self._source.name, "episode": episode, "frame": int(frame), "instruction": instruction}
            copy = len(self._rows) % self._source.copies
            if self._source.clean_every > 1:
                label |= {"copy": copy, "is_augmented": self._source.is_augmented(int(frame), copy)}
            self._add(window_key(self._key, episode, frame, copy), row.data, label, episode, frame, text)
        self._records[-1]["windows"] += len(windows)

    def describe(self, facts: EpisodeFacts) -> None:
        """Records the `facts` of the whole of the current episode."""
        self._facts.append((int(self._episodes[-1].number), facts))

    def note(self, text: str) -> None:
        """Records `text` as a warning about the current episode."""
        episode = self._episodes[-1]
        self._notes.append((int(episode.number), f"{episode.name}: {text}"))

    def skip(self, episode: EpisodeRecord, cause: str) -> None:
        """Leaves `episode` out of the index, with its segments in other parts, and records the `cause`."""
        self._skipped.append({"episode": int(episode.number), "name": episode.name, "cause": cause})
        if self._begun_at and self._episodes[-1].number == episode.number:
            position, row_count = self._begun_at
            self._tar.seek(position)
            self._tar.truncate()
            del self._rows[row_count:]
            self._episodes.pop()
            self._records.pop()
            self._begun_at = None

    def _details(self) -> dict[str, Any]:
        return {
            "skipped": self._skipped,
            "notes": self._notes,
            "facts": self._facts,
            "names": [episode.name for episode in self._episodes],
            "tasks": [episode.task for episode in self._episodes],
            "episodes": _to_base64(np.array(self._records, self._source.episode_row)),
        }
