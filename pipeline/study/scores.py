"""A study's tables: success pooled over seeds, and the differences between rows on the same episodes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from wamkit.pipeline.evaluation.results import Z, wilson
from wamkit.pipeline.study.folder import StudyFolder
from wamkit.pipeline.study.plan import Cell, Row


class Score(NamedTuple):
    """Of a row in a column, over the seeds that are whole."""

    successes: int
    episodes: int
    crashed: int  # further episodes, which count in no rate
    by_seed: dict[int, float]
    # Success by seed, split, task, group and trial. RoboTwin records none.
    outcomes: dict[tuple[Any, ...], bool]

    @property
    def rate(self) -> float:
        return self.successes / self.episodes

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.successes, self.episodes)


class Difference(NamedTuple):
    value: float
    interval: tuple[float, float]
    episodes: int
    by_seed: dict[int, float]

    @property
    def is_clear(self) -> bool:
        """The interval covers only the luck of the episodes, so every seed must agree too."""
        low, high = self.interval
        return low * high > 0 and all(value * self.value > 0 for value in self.by_seed.values())


def score_of(folder: StudyFolder, row: Row, column: str) -> Score | None:
    seeds: dict[int, dict[Cell, Any]] = defaultdict(dict)
    for cell in folder.plan.cells(row, column):
        seeds[cell.seed][cell] = folder.results(cell)
    # A seed that lacks a split would skew the pool.
    whole = {seed: found for seed, found in seeds.items() if all(r and r["episodes"] for r in found.values())}

    def total(key: str, seeds: Iterable[int]) -> int:
        return sum(results[key] for seed in seeds for results in whole[seed].values())

    outcomes = {
        (cell.seed, cell.split, one["task"], one["group"], one["trial"]): one["outcome"] == "success"
        for found in whole.values()
        for cell, results in found.items()
        for one in results.get("outcomes", [])
        if one["outcome"] != "crash"
    }
    by_seed = {seed: total("successes", [seed]) / total("episodes", [seed]) for seed in whole}
    counts = (total(key, whole) for key in ("successes", "episodes", "crashed"))
    return Score._make([*counts, by_seed, outcomes]) if whole else None


def difference(first: Score | None, second: Score | None) -> Difference | None:
    """First less second, with Agresti and Min's 95% interval for matched pairs."""
    if not (first and second and (shared := sorted(first.outcomes.keys() & second.outcomes.keys()))):
        return None
    gains: dict[int, list[int]] = defaultdict(list)
    for key in shared:
        gains[key[0]].append(first.outcomes[key] - second.outcomes[key])
    won, lost = (sum(values.count(sign) for values in gains.values()) for sign in (1, -1))
    # Half an episode is added to each of the four kinds of pair.
    count = len(shared) + 2
    middle, half = (won - lost) / count, Z * math.sqrt(won + lost + 1 - (won - lost) ** 2 / count) / count
    by_seed = {seed: sum(values) / len(values) for seed, values in gains.items()}
    return Difference((won - lost) / len(shared), (max(-1, middle - half), min(1, middle + half)), len(shared), by_seed)
