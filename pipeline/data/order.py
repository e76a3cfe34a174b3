"""Which window sample n is: a full shuffle that is computed, never stored, so a loader's whole state is n."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

_MASK = (1 << 64) - 1


@lru_cache(maxsize=1024)
def _round_keys(key: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(np.frombuffer(hashlib.sha512(repr(tuple(map(int, key))).encode()).digest(), "<u8").tolist())


def permute(position: int, size: int, key: tuple[int, ...]) -> int:
    """Where the permutation of range(size) that `key` picks sends `position`. Resumed runs depend on every detail."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low, keys = (1 << half) - 1, _round_keys(key)
    while True:
        # A Feistel network permutes range(4**half); following its cycle back into range(size) permutes that.
        left, right = position >> half, position & low
        for round_key in keys:
            mixed = (right ^ round_key) * 0xBF58476D1CE4E5B9 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _MASK
            left, right = right, (left + (mixed >> 64 - half)) & low
        position = left << half | right
        if position < size:
            return position


class Pool(NamedTuple):
    """Episodes of one source that are used alike."""

    source: int
    has_actions: bool
    firsts: np.ndarray  # each episode's first row in the source's index
    bounds: np.ndarray  # 0, then the running count of their windows
    quota: int  # samples in an epoch

    @property
    def size(self) -> int:
        return int(self.bounds[-1])


class WindowRef(NamedTuple):
    source: int
    row: int
    has_actions: bool


class Order:
    def __init__(self, pools: Sequence[Pool], seed: int) -> None:
        self.pools, self.seed = pools, seed
        self.starts = [0, *accumulate(pool.quota for pool in pools)]

    def __getitem__(self, number: int) -> WindowRef:
        epoch, position = divmod(number, self.starts[-1])
        position = permute(position, self.starts[-1], (self.seed, epoch))
        which = bisect_right(self.starts, position) - 1
        pool = self.pools[which]
        # Laps run on across epochs, so a thinned pool shows all of its windows before it repeats one.
        lap, window = divmod(epoch * pool.quota + position - self.starts[which], pool.size)
        if pool.quota % pool.size:
            window = permute(window, pool.size, (self.seed, lap, which))
        episode = pool.bounds.searchsorted(window, "right") - 1
        return WindowRef(pool.source, int(pool.firsts[episode] + window - pool.bounds[episode]), pool.has_actions)
