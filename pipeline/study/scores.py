"""A study's tables: success pooled over seeds, and the differences between rows on the same episodes."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from wamkit.pipeline.evaluation.results import Z_95, wilson
from wamkit.pipeline.study.folder import StudyFolder
from wamkit.pipeline.study.plan import Cell, Row


class Score(NamedTuple):
    """The success of one row in one column, pooled over the seeds that have all their evaluations.

    Attributes:
        successes: The number of successful episodes.
        episodes: The number of episodes that succeeded or failed.
        crashed: The number of further episodes, which count in no rate.
        by_seed: Each seed's success rate.
        outcomes: Whether each episode succeeded, by seed, split, task, group and trial. RoboTwin records none.
    """

    successes: int
    episodes: int
    crashed: int
    by_seed: dict[int, float]
    outcomes: dict[tuple[Any, ...], bool]

    @property
    def rate(self) -> float:
        """The success rate, from 0 to 1."""
        return self.successes / self.episodes

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the rate."""
        return wilson(self.successes, self.episodes)


class Difference(NamedTuple):
    """The gap between two success rates on the same episodes, with its 95% interval and each seed's own gap."""

    value: float
    interval: tuple[float, float]
    episodes: int
    by_seed: dict[int, float]

    @property
    def is_clear(self) -> bool:
        """Whether the interval excludes zero and every seed agrees, since the interval ignores training's variance."""
        low, high = self.interval
        return low * high > 0 and all(value * self.value > 0 for value in self.by_seed.values())


def score_of(folder: StudyFolder, row: Row, column: str) -> Score | None:
    """Returns the score of `row` in `column`, or None if no seed has all its evaluations yet."""
    results: dict[Cell, Any] = {cell: folder.results(cell) for cell in folder.plan.cells(row, column)}
    # A seed that lacks a split would skew the pool.
    incomplete_seeds = {cell.seed for cell, result in results.items() if not (result and result["episodes"])}
    results = {cell: result for cell, result in results.items() if cell.seed not in incomplete_seeds}
    if not results:
        return None
    successes: Counter[int] = Counter()
    episodes: Counter[int] = Counter()
    outcomes = {}
    for cell, result in results.items():
        successes[cell.seed] += result["successes"]
        episodes[cell.seed] += result["episodes"]
        for episode in result.get("outcomes", []):
            if episode["outcome"] != "crash":
                key = (cell.seed, cell.split, episode["task"], episode["group"], episode["trial"])
                outcomes[key] = episode["outcome"] == "success"
    crashed = sum(result["crashed"] for result in results.values())
    by_seed = {seed: successes[seed] / episodes[seed] for seed in episodes}
    return Score(successes.total(), episodes.total(), crashed, by_seed, outcomes)


def difference(first: Score | None, second: Score | None) -> Difference | None:
    """Returns `first` minus `second` on the episodes that both played, or None if there are none."""
    if not (first and second):
        return None
    shared = sorted(first.outcomes.keys() & second.outcomes.keys())
    if not shared:
        return None
    gains_by_seed: dict[int, list[int]] = defaultdict(list)
    for key in shared:
        gains_by_seed[key[0]].append(first.outcomes[key] - second.outcomes[key])
    won = sum(gains.count(1) for gains in gains_by_seed.values())
    lost = sum(gains.count(-1) for gains in gains_by_seed.values())
    by_seed = {seed: sum(gains) / len(gains) for seed, gains in gains_by_seed.items()}
    return Difference((won - lost) / len(shared), _paired_interval(won, lost, len(shared)), len(shared), by_seed)


def _paired_interval(won: int, lost: int, pairs: int) -> tuple[float, float]:
    """Returns Agresti and Min's 95% interval, which adds half an episode to each of the four kinds of pair."""
    count = pairs + 2
    middle = (won - lost) / count
    half = Z_95 * math.sqrt(won + lost + 1 - (won - lost) ** 2 / count) / count
    return max(-1, middle - half), min(1, middle + half)
