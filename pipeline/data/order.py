"""Says which window sample number n of a run is.

The order is a full shuffle that is computed and never stored, so the whole state of a loader is n.
"""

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
    digest = hashlib.sha512(repr(tuple(map(int, key))).encode()).digest()
    return tuple(np.frombuffer(digest, "<u8").tolist())


def permute(position: int, size: int, key: tuple[int, ...]) -> int:
    """Returns where `position` goes in the random permutation of `range(size)` that `key` picks.

    Resumed runs depend on every detail of this function.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    round_keys = _round_keys(key)
    while True:
        # A Feistel network permutes range(4**half_bits). Following its cycle back into range(size) permutes that.
        left, right = position >> half_bits, position & half_mask
        for round_key in round_keys:
            mixed = ((right ^ round_key) * 0xBF58476D1CE4E5B9) & _MASK
            mixed = ((mixed ^ (mixed >> 32)) * 0x94D049BB133111EB) & _MASK
            left, right = right, (left + (mixed >> (64 - half_bits))) & half_mask
        position = (left << half_bits) | right
        if position < size:
            return position


class EpisodePool(NamedTuple):
    """The episodes of one source that have the same role in a run."""

    source: int
    has_actions: bool
    first_rows: np.ndarray  # each episode's first row in the source's index of windows
    offsets: np.ndarray  # 0, and then the running count of the episodes' windows
    quota: int  # how many samples the pool gives in an epoch
    step: int = 1  # the rows from one window to the next
    copies: int = 1  # how many rows, from a window's first, hold the copies of it that are used

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return len(self.first_rows)

    @property
    def windows(self) -> int:
        """The number of windows."""
        return int(self.offsets[-1])


class WindowRef(NamedTuple):
    """Identifies the window of one sample."""

    source: int
    row: int  # in the source's index of windows
    has_actions: bool  # whether the run may use its actions


class SampleOrder:
    """Maps each sample number to a window. An epoch holds each pool's quota, in an order of its own.

    Args:
        pools: The pools to draw from.
        seed: Decides the order.
    """

    def __init__(self, pools: Sequence[EpisodePool], seed: int) -> None:
        self.pools = pools
        self.seed = seed
        self._pool_starts = [0, *accumulate(pool.quota for pool in pools)]
        self.epoch_size = self._pool_starts[-1]

    def __getitem__(self, number: int) -> WindowRef:
        epoch, position = divmod(number, self.epoch_size)
        position = permute(position, self.epoch_size, (self.seed, epoch))
        pool_number = bisect_right(self._pool_starts, position) - 1
        pool = self.pools[pool_number]
        # Laps through a pool run on across epochs, so a thinned pool shows all of its windows before it repeats one.
        lap, window = divmod(epoch * pool.quota + position - self._pool_starts[pool_number], pool.windows)
        if pool.quota % pool.windows:
            window = permute(window, pool.windows, (self.seed, lap, pool_number))
        episode = pool.offsets.searchsorted(window, "right") - 1
        # Each time that a window comes, it is its next augmented copy.
        copy = (lap + window) % pool.copies
        row = int(pool.first_rows[episode] + (window - pool.offsets[episode]) * pool.step + copy)
        return WindowRef(pool.source, row, pool.has_actions)
