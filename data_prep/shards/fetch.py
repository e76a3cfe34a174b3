"""Reads byte ranges of a shard set's files. Reads are checked, concurrent, retried, and cached on request."""

import logging
import os
import sqlite3
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tenacity
from diskcache import FanoutCache
from filelock import FileLock

from wamkit.configs.data import LoaderSettings
from wamkit.configs.errors import CorruptFile, StorageError, StoreUnavailable, UserError
from wamkit.configs.system import storage
from wamkit.configs.system.machine import private_folder
from wamkit.configs.system.retry import http_status, with_retries
from wamkit.data_prep.shards.layout import Checksum

log = logging.getLogger(__name__)


DAMAGED_TRIES = 3  # wrong bytes may be the network's fault, but not every time
BLOCK = 4 << 20
BLOCKS_AT_ONCE = 8


class ByteRange(NamedTuple):
    """A range of bytes in one file, with their CRC-32 if it is known."""

    path: str  # within the shard set
    offset: int
    size: int
    crc: int | None


def _checked(span: ByteRange, data: bytes) -> bytes:
    if len(data) != span.size:
        raise CorruptFile(f"it ends before byte {span.offset + span.size}")
    if span.crc is not None and zlib.crc32(data) != span.crc:
        raise CorruptFile(f"the checksum of bytes {span.offset} to {span.offset + span.size} is wrong")
    return data


def _log_retry(state: tenacity.RetryCallState) -> None:
    assert state.outcome is not None
    log.warning("reading %s again: %s", state.args[1].path, state.outcome.exception())


class Fetcher:
    """Reads the files of one shard set. Make it in the process that uses it, since it does not survive a fork.

    A file that is missing or damaged raises `UserError`.

    Args:
        url: The shard set.
        settings: How many requests may be in flight, and where and how much to cache.
    """

    def __init__(self, url: str, settings: LoaderSettings) -> None:
        self.url = url
        self._settings = settings
        self._is_local = storage.is_local(url)
        self._fs, self._root = storage.locate(url, settings.concurrency)
        # In the training process, threads would cost more than a local read takes.
        use_threads = settings.workers or not self._is_local
        self._pool = ThreadPoolExecutor(settings.concurrency) if use_threads else None
        self._cache = None
        if settings.cache_gb and not self._is_local:
            self._cache = FanoutCache(self._cache_folder() / "ranges", shards=4, size_limit=settings.cache_gb * 1e9)

    def at(self, url: str) -> "Fetcher":
        """Returns a fetcher for the shard set at `url`, which shares this one's threads and cache."""
        other = Fetcher(url, self._settings.model_copy(update={"cache_gb": 0}))
        other._pool = self._pool
        other._cache = None if other._is_local else self._cache
        return other

    def submit(self, span: ByteRange) -> Future[bytes]:
        """Starts to read `span`, and returns the future of its bytes."""
        if self._pool:
            return self._pool.submit(self.read, span)
        done: Future[bytes] = Future()
        done.set_result(self.read(span))
        return done

    def map[T, U](self, read: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Returns `read` of each of the `items`. The calls run in threads where `submit` would use them."""
        return list(self._pool.map(read, items) if self._pool else map(read, items))

    def read(self, span: ByteRange) -> bytes:
        """Returns the bytes of `span`, from the cache if they are there."""
        if self._cache is None or span.crc is None:
            return self._fetch(span)
        key = ":".join(map(str, span))
        data = self._cache.get(key)
        if data is None or zlib.crc32(data) != span.crc:
            data = self._fetch(span)
            with suppress(OSError, sqlite3.OperationalError):  # a full disk costs speed, not the run
                self._cache.set(key, data)
        return bytes(data)

    def read_file(self, path: str, checksum: Checksum) -> bytes:
        """Returns the whole of the small file `path`, checked against `checksum`."""
        return self._fetch(ByteRange(path, 0, checksum.size, checksum.crc))

    def blocks(self, path: str, checksum: Checksum) -> Iterator[bytes]:
        """Yields the large file `path` in pieces. The `checksum` is compared only after the last piece."""
        spans = [
            ByteRange(path, offset, min(BLOCK, checksum.size - offset), None)
            for offset in range(0, checksum.size, BLOCK)
        ]
        crc = 0
        with ThreadPoolExecutor(BLOCKS_AT_ONCE) as pool:
            for start in range(0, len(spans), BLOCKS_AT_ONCE):
                for block in pool.map(self._fetch, spans[start : start + BLOCKS_AT_ONCE]):
                    crc = zlib.crc32(block, crc)
                    yield block
        if crc != checksum.crc:
            raise self._damage_error(path, "its checksum is wrong")

    def check(self, path: str, checksum: Checksum) -> None:
        """Reads the file `path`, only to compare it with `checksum`."""
        deque(self.blocks(path, checksum), maxlen=0)

    def local_file(self, path: str, checksum: Checksum) -> Path:
        """Returns a local path for the file `path`. One process on each node downloads a remote file for all."""
        if self._is_local:
            self.check(path, checksum)  # which also brings it into the node's page cache
            return Path(self._root, path)
        copy = self._cache_folder() / f"{path.replace('/', '-')}-{checksum.crc:08x}"
        with FileLock(f"{copy}.lock"):
            if (storage.info(str(copy)) or {}).get("size") != checksum.size:
                try:
                    with storage.writing(str(copy)) as draft, draft.open("wb") as file:
                        file.writelines(self.blocks(path, checksum))
                except StorageError as error:
                    if isinstance(error, StoreUnavailable) or str(copy) not in str(error):
                        raise
                    raise UserError(f"cannot keep the index in {copy.parent}; set data.cache_dir ({error})") from None
        return copy

    def close(self) -> None:
        """Cancels the reads that have not begun."""
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _cache_folder(self) -> Path:
        folder = Path(self._settings.cache_dir or tempfile.gettempdir()).expanduser() / f"wamkit-{os.getuid()}"
        try:
            return private_folder(folder)
        except PermissionError as error:
            raise UserError(f"{error}; remove it, or set data.cache_dir") from None

    def _fetch(self, span: ByteRange) -> bytes:
        try:
            return self._read_once(span) if self._is_local else self._read_remote(span)
        except CorruptFile as error:
            raise self._damage_error(span.path, str(error)) from None
        except FileNotFoundError:
            raise self._damage_error(span.path, "it is missing") from None

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(CorruptFile),
        stop=tenacity.stop_after_attempt(DAMAGED_TRIES),
        before_sleep=_log_retry,
        reraise=True,
    )
    def _read_remote(self, span: ByteRange) -> bytes:
        return self._read_once(span)

    def _read_once(self, span: ByteRange) -> bytes:
        read = partial(self._pread if self._is_local else self._request, span)
        return _checked(span, with_retries("read", f"{self.url}/{span.path}", read))

    def _pread(self, span: ByteRange) -> bytes:
        descriptor = os.open(f"{self._root}/{span.path}", os.O_RDONLY)
        try:
            return os.pread(descriptor, span.size, span.offset)
        finally:
            os.close(descriptor)

    def _request(self, span: ByteRange) -> bytes:
        try:
            return bytes(self._fs.cat_file(f"{self._root}/{span.path}", start=span.offset, end=span.offset + span.size))
        except OSError as error:
            if http_status(error) == 416:  # The file ends before the range.
                return b""
            # The next try may need a new client, with new keys.
            self._fs = storage.locate(self.url, self._settings.concurrency)[0]
            raise

    def _damage_error(self, path: str, cause: str) -> UserError:
        remedy = (
            "restore it from a copy, or prepare the sources into a new folder; `wam inspect --verify` lists all damage"
        )
        return UserError(f"{storage.join(self.url, path)} is damaged: {cause}\n{remedy}")
