"""Reads one version of a shard set by its index. Each table is fetched when it is first needed."""

import json
import mmap
import tarfile
from bisect import bisect_left
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from wamkit.configs.data import LoaderSettings
from wamkit.configs.system.retry import with_retries
from wamkit.data_prep.shards.facts import EpisodeFacts, read_facts
from wamkit.data_prep.shards.fetch import ByteRange, Fetcher
from wamkit.data_prep.shards.layout import ROWS, Kind, Part, StoredSource, index_path, read_version, tar_path


class SourceIndex:
    """The index of one stored source. docs/shards.md lists the columns of its tables."""

    def __init__(self, fetcher: Fetcher, stored: StoredSource) -> None:
        self._fetcher = fetcher
        self.stored = stored
        self.source = stored.source
        self.key = stored.source.key
        self._maps: list[mmap.mmap] = []

    @cached_property
    def episodes(self) -> np.ndarray:
        """The table of episodes. Their windows are stored in this order, each episode's together."""
        return np.frombuffer(self._read("episodes.bin"), self.source.episode_row)

    @cached_property
    def first_windows(self) -> np.ndarray:
        """The row of each episode's first window."""
        return np.cumsum(self.episodes["windows"]) - self.episodes["windows"]

    @cached_property
    def lists(self) -> dict[str, Any]:
        """The names of its `tasks` and `episodes`, and the checksums of its `tars`."""
        return dict(json.loads(self._read("lists.json")))

    @cached_property
    def windows(self) -> np.ndarray:
        """The table of windows, mapped from a file."""
        return self._map("windows")

    @cached_property
    def text(self) -> np.ndarray:
        """The table of text embeddings, mapped from a file."""
        return self._map("text")

    @cached_property
    def facts(self) -> list[EpisodeFacts]:
        """The facts of each episode. It raises `UserError`, with the remedy, for shards that were made without them."""
        by_number = read_facts(self._fetcher.url, self.source)
        return [by_number[number] for number in self.episodes["number"].tolist()]

    @cached_property
    def flag_columns(self) -> list[str]:
        """The source's columns that hold an outcome, or only 0 and 1, for each frame or each episode."""
        flags = {item for facts in self.facts for item in facts.flags.items()}
        return sorted({name for name, _ in flags if (name, None) not in flags})

    def episode_flags(self, column: str) -> np.ndarray | None:
        """Returns whether `column` is ever true or positive in each episode, or None if it is not in `flag_columns`."""
        if column not in self.flag_columns:
            return None
        return np.array([facts.flags.get(column, False) for facts in self.facts], bool)

    def motion(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each episode, the first frame at which the robot moves, and one past the last."""
        return np.array([facts.start for facts in self.facts]), np.array([facts.stop for facts in self.facts])

    def tasks(self, block: int | None = None) -> list[str]:
        """Returns each episode's task. With `block`, a demo's task is the number of its block of that many."""
        if block and self.source.action_dim:
            return [str(number // block) for number in self.episodes["number"].tolist()]
        return [self.lists["tasks"][task] for task in self.episodes["task"].tolist()]

    def table(self, kind: Kind) -> np.ndarray:
        """Returns the table of that `kind`."""
        return self.windows if kind == "windows" else self.text

    def part_bounds(self, kind: Kind) -> list[int]:
        """Returns the first row of each part in the table of `kind`, and then the number of rows."""
        parts = self.table(kind)["part"]
        # NumPy's own search would copy the whole column, and so read every page of a mapped table.
        return [bisect_left(parts, number) for number in range(len(self.source.parts(kind)) + 1)]

    def span(self, kind: Kind, row: int) -> ByteRange:
        """Returns where the safetensors of that `row` of the table of `kind` lie."""
        offset, size, crc, part, *_ = self.table(kind)[row].item()
        return ByteRange(tar_path(self.key, Part(kind, part)), offset, size, crc)

    def label(self, kind: Kind, row: int) -> dict[str, Any]:
        """Returns the KEY.json of that `row` of the table of `kind`, which follows its safetensors in the tar."""
        path, offset, size, _ = self.span(kind, row)
        offset += size + -size % tarfile.BLOCKSIZE
        header_bytes = self._fetcher.read(ByteRange(path, offset, tarfile.BLOCKSIZE, None))
        header = tarfile.TarInfo.frombuf(header_bytes, "ascii", "strict")
        return dict(json.loads(self._fetcher.read(ByteRange(path, offset + tarfile.BLOCKSIZE, header.size, None))))

    def release(self) -> None:
        """Leaves the pages read so far to the node's page cache, so that each worker is not charged for all."""
        for mapped in self._maps:
            mapped.madvise(mmap.MADV_DONTNEED)

    def _read(self, name: str) -> bytes:
        return self._fetcher.read_file(index_path(self.key, name), self.stored.index[name])

    def _map(self, kind: Kind) -> np.ndarray:
        name = f"{kind}.bin"
        path = self._fetcher.local_file(index_path(self.key, name), self.stored.index[name])
        with with_retries("read", str(path), lambda: path.open("rb")) as file:
            mapped = mmap.mmap(file.fileno(), self.stored.index[name].size, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        self._maps.append(mapped)
        return np.frombuffer(mapped, ROWS[kind])


class ShardSet:
    """One version of a shard set, open for reading in this process. Sources are given by their position.

    Args:
        url: The output of `wam prepare`.
        version: The version of the manifest. The default is the latest.
        reading: The settings for concurrency and caching.
    """

    def __init__(self, url: str, version: int | None = None, reading: LoaderSettings | None = None) -> None:
        self.url = url
        self.manifest = read_version(url, version)
        self.fetcher = Fetcher(url, reading or LoaderSettings())
        self.indexes = [SourceIndex(self.fetcher, stored) for stored in self.manifest.sources]

    def index(self, source: int) -> SourceIndex:
        """Returns the index of `source`."""
        return self.indexes[source]

    def window(self, source: int, row: int) -> dict[str, Tensor]:
        """Returns the tensors of the window in that `row` of `source`."""
        return safetensors.torch.load(self.fetcher.read(self.indexes[source].span("windows", row)))

    def text(self, source: int, number: int) -> Tensor:
        """Returns the unpadded embedding of instruction `number` of `source`."""
        return safetensors.torch.load(self.fetcher.read(self.indexes[source].span("text", number)))["embedding"]

    def label(self, source: int, row: int, kind: Kind = "windows") -> dict[str, Any]:
        """Returns the KEY.json of that `row` of `source`."""
        return self.indexes[source].label(kind, row)
