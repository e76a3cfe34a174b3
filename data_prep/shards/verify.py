"""Checks every checksum of a shard set: each index file's, each tar's, and each record's."""

import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from tqdm import tqdm

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.data_prep.shards.facts import has_facts, read_facts
from wamkit.data_prep.shards.layout import ROWS, Checksum, Part, index_path, tar_path
from wamkit.data_prep.shards.reader import ShardSet, SourceIndex

TARS_AT_ONCE = 4


def find_damage(shards: ShardSet) -> list[str]:
    """Reads all of `shards`, and returns a line for each file that is damaged or missing."""
    damage = []
    checks: list[Callable[[], object]] = []
    for index in shards.indexes:
        files = {index_path(index.key, name): checksum for name, checksum in index.stored.index.items()}
        errors = [_error_of(partial(shards.fetcher.check, path, checksum)) for path, checksum in files.items()]
        if broken := list(filter(None, errors)):
            damage += broken  # Its tars cannot be checked without the index.
        else:
            checks += _tar_checks(shards, index)
        if has_facts(shards.url, index.source):
            checks.append(partial(read_facts, shards.url, index.source))
    pool = ThreadPoolExecutor(TARS_AT_ONCE)
    try:
        results = tqdm(pool.map(_error_of, checks), "verifying", len(checks), leave=False, unit="tar", disable=None)
        return damage + list(filter(None, results))
    finally:
        pool.shutdown(cancel_futures=True)


def _tar_checks(shards: ShardSet, index: SourceIndex) -> list[Callable[[], None]]:
    checks: list[Callable[[], None]] = []
    for kind in ROWS:
        table = index.table(kind)
        tars = index.lists["tars"][kind]
        pieces = np.split(table, index.part_bounds(kind)[1:-1])
        for number, (tar, rows) in enumerate(zip(tars, pieces, strict=True)):
            if tar:
                path = tar_path(index.key, Part(kind, number))
                checks.append(partial(_check_tar, shards, path, Checksum(**tar), rows))
    return checks


def _check_tar(shards: ShardSet, path: str, checksum: Checksum, rows: np.ndarray) -> None:
    data = memoryview(b"".join(shards.fetcher.blocks(path, checksum)))
    for offset, size, crc, *_ in rows.tolist():
        if zlib.crc32(data[offset : offset + size]) != crc:
            raise UserError(f"{storage.join(shards.url, path)} is damaged: the record at byte {offset} is wrong")


def _error_of(check: Callable[[], object]) -> str | None:
    try:
        check()
    except UserError as error:
        return str(error).splitlines()[0]
    return None
