"""Streams the windows of a shard set from whole tar files, through `webdataset`."""

import io
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from wamkit.data_prep.shards.layout import Checksum, Part, tar_path, window_key
from wamkit.data_prep.shards.reader import ShardSet

if TYPE_CHECKING:
    from wamkit.data_prep.shards.dataset import Dataset

ITEMS_AT_ONCE = 32


class _TarRows(NamedTuple):
    """The rows of a source's index that are to be read from one tar file."""

    source: int
    part: int
    rows: range


class WindowStream(IterableDataset[dict[str, Any]]):
    """The result of `Dataset.stream`, which describes the arguments. Its length is this rank's number of windows.

    The shards are put in order, and their windows are cut into one run for each rank and, within it, for each worker.
    The ranks' runs differ in length by at most one window, however few shards there are.
    """

    def __init__(self, dataset: "Dataset", shuffle: bool, seed: int, buffer: int, rank: int, world_size: int) -> None:
        self._dataset = dataset
        self._shuffle = shuffle
        self._seed = seed
        self._buffer = buffer
        self._positions = _share(range(len(dataset)), rank, world_size)
        # It is shared, so that `set_epoch` also reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffled order of the next pass. Every rank must give the same `epoch`."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        from webdataset import filters

        worker = get_worker_info()
        positions = _share(self._positions, worker.id, worker.num_workers) if worker else self._positions
        reader = self._dataset._reader()
        seed = f"{self._seed} {int(self._epoch)}"
        tars = _list_tars(reader.shards)
        if self._shuffle:
            random.Random(seed).shuffle(tars)
        windows = _read_windows(reader.shards, _select(tars, positions))
        if self._shuffle:
            generator = random.Random(f"{seed} {positions.start}")
            windows = filters.shuffle(self._buffer, initial=self._buffer, rng=generator)(windows)
        # Several at once, so that the requests for their text embeddings overlap.
        while group := list(islice(windows, ITEMS_AT_ONCE)):
            yield from reader.shards.fetcher.map(lambda window: reader.make_item(*window), group)


def _share(positions: range, index: int, count: int) -> range:
    """Returns run `index` of `count` nearly equal runs of `positions`."""
    return positions[len(positions) * index // count : len(positions) * (index + 1) // count]


def _list_tars(shards: ShardSet) -> list[_TarRows]:
    """Lists the tars that the index refers to. The folder may hold more, such as those of an unfinished source."""
    tars = []
    for source, index in enumerate(shards.indexes):
        bounds = index.part_bounds("windows")
        for part in np.flatnonzero(np.diff(bounds)).tolist():
            tars.append(_TarRows(source, part, range(bounds[part], bounds[part + 1])))
    return tars


def _select(tars: list[_TarRows], positions: range) -> list[_TarRows]:
    """Returns the rows at `positions`, counting through `tars` in their order."""
    selected = []
    offset = 0
    for tar in tars:
        rows = tar.rows[max(0, positions.start - offset) : max(0, positions.stop - offset)]
        if rows:
            selected.append(tar._replace(rows=rows))
        offset += len(tar.rows)
    return selected


def _read_windows(shards: ShardSet, tars: list[_TarRows]) -> Iterator[tuple[int, int, bytes]]:
    """Yields the source, row and safetensors of each window, while a thread downloads the next tar."""
    with ThreadPoolExecutor(1) as pool:
        downloads = (pool.submit(_download, shards, tar) for tar in tars)
        upcoming = next(downloads, None)
        for tar in tars:
            assert upcoming is not None
            content = upcoming.result()
            upcoming = next(downloads, None)
            yield from _unpack(shards, tar, content)


def _download(shards: ShardSet, tar: _TarRows) -> bytes:
    """Returns a whole tar, so that its checksum is known to be right before any of its windows is used."""
    index = shards.indexes[tar.source]
    checksum = Checksum(**index.lists["tars"]["windows"][tar.part])
    return b"".join(shards.fetcher.blocks(tar_path(index.key, Part("windows", tar.part)), checksum))


def _unpack(shards: ShardSet, tar: _TarRows, content: bytes) -> Iterator[tuple[int, int, bytes]]:
    # webdataset gets an open stream and decodes nothing, so it can neither run a `pipe:` command nor load a pickle.
    from webdataset.tariterators import group_by_keys, tar_file_expander

    index = shards.indexes[tar.source]
    records = index.windows[tar.rows.start : tar.rows.stop][["episode", "frame"]].tolist()
    copies = index.source.copies
    rows = {}
    for (episode, frame), row in zip(records, tar.rows, strict=True):
        rows[window_key(index.key, episode, frame, row % copies)] = row
    streams = [{"url": shards.url, "stream": io.BytesIO(content)}]
    files = tar_file_expander(streams, select_files=lambda name: name.removesuffix(".safetensors") in rows)
    for sample in group_by_keys(files):
        yield tar.source, rows.pop(sample["__key__"]), sample["safetensors"]
    assert not rows, "the index lists windows that their tar does not hold"
