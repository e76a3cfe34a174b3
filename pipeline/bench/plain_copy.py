"""The floor of the storage benchmarks: the fastest of several plain ways to read or write the same bytes.

It checks and converts nothing, and shares no code with wamkit's own reading and writing of tensors.
"""

import errno
import mmap
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from wamkit.configs.system import storage
from wamkit.pipeline.bench.measure import Figures, rounded, summarize_ms

BLOCK = 1 << 24
MANY = 16
# For a disk, each way has a number of threads and the flags to open with. For a bucket, it has a size of request.
DISK_WAYS = {
    "buffered, one thread": (1, 0),
    f"buffered, {MANY} threads": (MANY, 0),
    "direct, one thread": (1, getattr(os, "O_DIRECT", 0)),
    f"direct, {MANY} threads": (MANY, getattr(os, "O_DIRECT", 0)),
}
BUCKET_WAYS = {"requests of 16 MiB": BLOCK, "requests of 64 MiB": 4 * BLOCK}


def drop_from_cache(urls: Iterable[str]) -> None:
    """Has Linux forget its copies of these files, which must have been flushed. A bucket's caches are its own."""
    for url in filter(storage.is_local, urls):
        descriptor = os.open(storage.absolute(url), os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


class PlainCopy:
    """Times plain copies. Call `read` or `write` after each timed run, so that both meet the same load."""

    def __init__(self) -> None:
        self._seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def read(self, urls: list[str], keep: bool = False) -> None:
        """Reads the files, cold, in each way. With `keep` they go to new memory, and else through small buffers."""
        sizes = {url: storage.size(url) for url in urls}
        if storage.is_local(urls[0]):
            ways = {name: partial(_read, sizes, keep, BLOCK, *way) for name, way in DISK_WAYS.items()}
        else:
            ways = {name: partial(_read, sizes, keep, size, MANY, 0) for name, size in BUCKET_WAYS.items()}
        for name, work in ways.items():
            drop_from_cache(urls)
            self._time("read", name, work)

    def write(self, folder: str, sizes: list[int]) -> None:
        """Writes files of these `sizes` under `folder` in each way, until the store has them for good."""
        folder = storage.join(folder, "plain")
        files = {storage.join(folder, str(number)): size for number, size in enumerate(sizes)}
        if storage.is_local(folder):
            block = _new_memory(BLOCK)
            block[:] = os.urandom(BLOCK)
            ways = {name: partial(_write_to_disk, files, block, *way) for name, way in DISK_WAYS.items()}
        else:
            # The files are all of the mean size, so that they can share one buffer.
            size = sum(sizes) // len(sizes)
            data = (os.urandom(BLOCK) * (size // BLOCK + 1))[:size]
            ways = {name: partial(_write_to_bucket, list(files), data, part) for name, part in BUCKET_WAYS.items()}
        for name, work in ways.items():
            self._time("write", name, work)
            storage.remove(folder)

    def _time(self, action: str, way: str, work: Callable[[], object]) -> None:
        start = time.perf_counter()
        try:
            work()
        except OSError as error:
            if error.errno == errno.EINVAL and way.startswith("direct"):
                return  # This file system has no direct I/O.
            raise
        self._seconds[action][way].append(time.perf_counter() - start)

    def report(self, seconds: list[float], size: int) -> Figures:
        """Returns the figures for runs of `seconds` that each moved `size` bytes, beside the fastest plain ways."""
        ms = summarize_ms(seconds)
        floor = {
            action: {way: summarize_ms(times)["median"] for way, times in ways.items()}
            for action, ways in self._seconds.items()
        }
        floor_ms = sum(min(ways.values()) for ways in floor.values())
        return {
            "ms": ms,
            "gb_per_s": rounded(size / 1e6 / ms["median"]),
            "floor": {"ms": rounded(floor_ms)} | {f"{action}_ms": ways for action, ways in floor.items()},
            "share_of_floor": rounded(floor_ms / ms["median"]),
        }


def _new_memory(size: int) -> memoryview:
    """Returns memory that is aligned for direct I/O, in the huge pages that are the quickest to fill."""
    memory = mmap.mmap(-1, _whole_pages(size), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def _read(sizes: dict[str, int], keep: bool, block: int, threads: int, flags: int) -> None:
    kept = {url: _new_memory(size) for url, size in sizes.items() if keep}
    own = threading.local()

    def read(place: tuple[str, int]) -> None:
        url, start = place
        if not storage.is_local(url):
            data = storage.read_range(url, start, min(start + block, sizes[url]))
            if keep:
                np.frombuffer(kept[url], np.uint8, len(data), start)[:] = np.frombuffer(data, np.uint8)
            return
        if not keep and not hasattr(own, "buffer"):
            own.buffer = _new_memory(block)
        descriptor = os.open(storage.absolute(url), os.O_RDONLY | flags)
        try:
            os.preadv(descriptor, [kept[url][start : start + block] if keep else own.buffer], start)
        finally:
            os.close(descriptor)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, [(url, start) for url, size in sizes.items() for start in range(0, size, block)]))


def _write_to_disk(files: dict[str, int], block: memoryview, threads: int, flags: int) -> None:
    def write(descriptor: int, size: int, start: int) -> None:
        os.pwrite(descriptor, block[: _whole_pages(size - start)], start)

    with ThreadPoolExecutor(threads) as pool:
        for url, size in files.items():
            path = Path(storage.absolute(url))
            storage.make_folder(path.parent)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
            try:
                list(pool.map(partial(write, descriptor, size), range(0, size, BLOCK)))
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _write_to_bucket(urls: list[str], data: bytes, part_size: int) -> None:
    def write(url: str) -> None:
        storage.call("write", url, lambda fs, path: fs.pipe_file(path, data, chunksize=part_size))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, urls))
