"""Moves gigabytes between memory and a file at any URL, at the rate of the store."""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import FileIO
from pathlib import Path

import numpy as np
from fsspec import AbstractFileSystem

from wamkit.configs.system import storage

BLOCK_BYTES = 1 << 24
REQUESTS_AT_ONCE = 8  # A bucket's rate is limited for each connection.
DIRECT = getattr(os, "O_DIRECT", 0)


def read_into(buffer: memoryview, url: str, start: int) -> int:
    """Fills `buffer` with the bytes of the file at `url` from `start` on, and returns how many there were."""

    def read_local(fs: AbstractFileSystem, path: str) -> int:
        with fs.open(path, "rb") as file:
            file.seek(start)
            return int(file.readinto(buffer))

    def read_remote(offset: int) -> int:
        block = buffer[offset : offset + BLOCK_BYTES]
        data = storage.read_range(url, start + offset, start + offset + len(block))
        if len(data) != len(block):
            return 0
        _copy(block, data)
        return len(data)

    if storage.is_local(url):
        return storage.call("read", url, read_local)
    offsets = range(0, len(buffer), BLOCK_BYTES)
    if len(offsets) == 1:
        return read_remote(0)
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return sum(pool.map(read_remote, offsets))


def write_buffers(url: str, buffers: Sequence[memoryview]) -> None:
    """Writes `buffers`, one after another, as the file at `url`. The file appears whole or not at all."""

    def fill(path: Path) -> None:
        if not storage.is_local(url):
            with path.open("wb") as draft:  # This copy is uploaded at once, so the page cache is the place for it.
                draft.writelines(buffers)
            return
        with path.open("wb", buffering=0) as file:
            # Direct I/O takes a tenth of the CPU time, and a checkpoint does not push the data out of the page cache.
            with suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(file, fcntl.F_SETFL, DIRECT)
            for block in _aligned_blocks(buffers):
                _write_block(file, block)

    storage.write_with(url, fill)


def _aligned_blocks(buffers: Sequence[memoryview]) -> Iterator[memoryview]:
    """Yields the bytes of `buffers` in blocks that begin on a page, as direct I/O needs. Each overwrites the last."""
    block = memoryview(mmap.mmap(-1, BLOCK_BYTES, flags=mmap.MAP_PRIVATE))
    filled = 0
    for rest in buffers:
        while count := min(len(rest), len(block) - filled):
            _copy(block[filled : filled + count], rest[:count])
            rest = rest[count:]
            filled += count
            if filled == len(block):
                yield block
                filled = 0
    yield block[:filled]


def _write_block(file: FileIO, block: memoryview) -> None:
    while block:
        try:
            block = block[os.write(file.fileno(), block) :]
        except OSError as error:
            if error.errno != errno.EINVAL or not fcntl.fcntl(file, fcntl.F_GETFL) & DIRECT:
                raise
            # Direct I/O refuses a part of a sector, such as the end of the file.
            fcntl.fcntl(file, fcntl.F_SETFL, 0)


def _copy(destination: memoryview, source: memoryview | bytes) -> None:
    # Unlike a memoryview, NumPy lets other threads run meanwhile, and one of them may be training.
    np.frombuffer(destination, np.uint8)[:] = np.frombuffer(source, np.uint8)
