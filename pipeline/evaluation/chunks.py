"""Decides which chunk each step's action comes from when answers arrive late, and measures the jumps between them."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from wamkit.configs.base import Frozen


class Jumps(Frozen):
    """How far the action moves from one step to the next, as a mean Euclidean distance in the simulator's units.

    Attributes:
        between_chunks: The mean over the steps that begin to use a new chunk, or None if there were none.
        within_chunks: The mean over the other steps, or None if there were none.
        steps_between: The number of steps in the first mean.
        steps_within: The number of steps in the second.
    """

    between_chunks: float | None = None
    within_chunks: float | None = None
    steps_between: int
    steps_within: int

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Returns the jumps of all the steps of `parts` together."""
        between = [(part.between_chunks, part.steps_between) for part in parts]
        within = [(part.within_chunks, part.steps_within) for part in parts]
        return cls(
            between_chunks=_weighted_mean(between),
            within_chunks=_weighted_mean(within),
            steps_between=sum(count for _, count in between),
            steps_within=sum(count for _, count in within),
        )


class ActionQueue:
    """The actions of one episode, as a robot executes them when each chunk arrives `delay` steps after its observation.

    Until a chunk arrives the robot goes on with the one before, so the new chunk's first `delay` actions are never
    executed. The first chunk is the exception: the robot is still at rest, and waits for it.
    """

    def __init__(self, delay: int) -> None:
        self._delay = delay
        self._actions: list[np.ndarray] = []  # one for each step of the episode, executed or planned
        self._chunk_starts: list[int] = []
        self.steps = 0

    def add(self, chunk: np.ndarray) -> None:
        """Takes the `chunk` [rows, action size] for an observation made after the steps so far."""
        skipped = self._delay if self._actions else 0
        start = self.steps + skipped
        self._actions[start:] = chunk[skipped:]
        self._chunk_starts.append(start)

    def pop(self) -> np.ndarray:
        """Returns the action of the next step."""
        self.steps += 1
        return self._actions[self.steps - 1].copy()  # A simulator may change its argument.

    def jumps(self) -> Jumps:
        """Returns the jumps among the actions that have been executed."""
        distances = np.linalg.norm(np.diff(self._actions[: self.steps], axis=0), axis=1)
        is_between = np.isin(np.arange(1, self.steps), self._chunk_starts)
        between = distances[is_between]
        within = distances[~is_between]
        return Jumps(
            between_chunks=float(between.mean()) if between.size else None,
            within_chunks=float(within.mean()) if within.size else None,
            steps_between=between.size,
            steps_within=within.size,
        )


def _weighted_mean(means: Sequence[tuple[float | None, int]]) -> float | None:
    total = sum(count for _, count in means)
    return sum((mean or 0.0) * count for mean, count in means) / total if total else None
