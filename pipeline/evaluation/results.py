"""An evaluation's folder: a file for each episode, which lets it continue, and `results.json`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Self

from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EXECUTION_OPTIONS
from wamkit.configs.load import validate
from wamkit.configs.system import storage
from wamkit.pipeline.evaluation.benchmark import Benchmark, Episode, Scene

VERSION = 2
Z = 1.959964  # 95%


class Outcome(Frozen):
    task: str
    group: str
    trial: int
    outcome: Literal["success", "failure", "crash"]
    steps: int | None = None
    instruction: str | None = None
    renderer: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, episode: Episode, **found: Any) -> Self:
        return cls(**episode.scene._asdict(), trial=episode.trial, **found)

    @property
    def episode(self) -> Episode:
        return Episode(Scene(self.task, self.group), self.trial)


class EvalFolder:
    """Each episode's file repeats the `setup`, so that jobs share nothing, and two setups can never be mixed."""

    def __init__(self, out: str, setup: dict[str, Any]) -> None:
        self.out, self.setup, self._folder = out, setup, storage.join(out, "episodes")
        self.results_url = storage.join(out, "results.json")
        read_results(out)  # Someone else's file is not overwritten.
        names = [name for name in storage.list_names(self._folder) if name.endswith(".json")]
        with ThreadPoolExecutor(16) as threads:
            self.outcomes = {found.episode: found for found in threads.map(self._read, names) if found}

    def _read(self, name: str) -> Outcome | None:
        url = storage.join(self._folder, name)
        content = _read_stored(url, "episode")
        setup = content.pop("setup", {})
        outcome = validate(Outcome, content, url)
        if not (changed := [key for key in self.setup if setup.get(key) != self.setup[key]]):
            return outcome
        if outcome.outcome == "crash":  # Another version of the simulator may be the cure.
            return None
        key = changed[0]
        was = f"{self.out} has episodes with {key} {setup.get(key)}, not {self.setup[key]}"
        raise UserError(f"{was}; restore that, or use a new --out")

    def is_finished(self, episode: Episode) -> bool:
        return episode in self.outcomes and self.outcomes[episode].outcome != "crash"

    def has_finished_any(self) -> bool:
        return any(map(self.is_finished, self.outcomes))

    def add(self, outcome: Outcome) -> None:
        url = storage.join(self._folder, f"{outcome.episode.file_name}.json")
        storage.write_manifest(url, "episode", VERSION, {**outcome.model_dump(exclude_none=True), "setup": self.setup})
        self.outcomes[outcome.episode] = outcome

    def write_results(self, results: dict[str, Any]) -> None:
        storage.write_manifest(self.results_url, "results", VERSION, results)


def read_results(out: str) -> dict[str, Any] | None:
    url = storage.join(out, "results.json")
    return _read_stored(url, "results") if storage.exists(url) else None


def _read_stored(url: str, kind: str) -> dict[str, Any]:
    content = storage.read_manifest(url, kind, VERSION)
    setup = content.get("setup", content)
    # Version 1 gave the name `paper` to the protocol that is now `paper-like`.
    if setup.get("protocol") == "paper" and storage.read_json(url)["format_version"] == 1:
        setup["protocol"] = "paper-like"
    return content


def summarize(benchmark: Benchmark, ledger: EvalFolder) -> dict[str, Any]:
    episodes = benchmark.episodes()
    if missing := [episode for episode in episodes if episode not in ledger.outcomes]:
        raise UserError(f"{len(missing)} of {len(episodes)} episodes have not run, such as {missing[0].name}")
    outcomes = [ledger.outcomes[episode] for episode in episodes]
    total = _tally(outcomes)
    if not benchmark.has_total({episode.scene for episode in episodes if ledger.is_finished(episode)}):
        total |= {"success_rate": None, "interval": None}
    return {
        "title": _title(benchmark, total["crashed"]),
        **total,
        **ledger.setup,
        "groups": _tallies(outcomes, "group"),
        "tasks": _tallies(outcomes, "task"),
        "outcomes": [outcome.model_dump(exclude_none=True) for outcome in outcomes],
    }


def score(successes: int, episodes: int, crashed: int = 0) -> dict[str, Any]:
    rate, interval = (successes / episodes, wilson(successes, episodes)) if episodes else (None, None)
    return {
        "success_rate": rate,
        "interval": interval,
        "successes": successes,
        "episodes": episodes,
        "crashed": crashed,
    }


def wilson(successes: int, episodes: int) -> tuple[float, float]:
    middle, total = successes + Z**2 / 2, episodes + Z**2
    half = Z * math.sqrt(successes * (episodes - successes) / episodes + Z**2 / 4)
    return round(max(0.0, (middle - half) / total), 6), round((middle + half) / total, 6)


def describe(results: dict[str, Any]) -> str:
    """A line for each group, or for each task where there is one group of few tasks, and the total."""
    by_task = len(results["groups"]) == 1 and len(results["tasks"]) <= 50 and results["success_rate"] is not None
    rows = [*results["tasks" if by_task else "groups"].items(), ("total", results)]
    width = max(len(name) for name, _ in rows)
    return "\n".join([results["title"], *(f"{name:<{width}}  {_line(row)}" for name, row in rows)])


def _line(row: dict[str, Any]) -> str:
    crashed = f"; {row['crashed']} more crashed" if row["crashed"] else ""
    if row["success_rate"] is None:
        return f"  none  until all tasks have run{crashed}"
    low, high = row["interval"]
    counts = f"{row['successes']} of {row['episodes']}"
    return f"{row['success_rate']:6.1%}  {counts}, 95% interval {low:.1%} to {high:.1%}{crashed}"


def _tally(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    kinds = [outcome.outcome for outcome in outcomes]
    return score(kinds.count("success"), len(kinds) - kinds.count("crash"), kinds.count("crash"))


def _tallies(outcomes: Iterable[Outcome], key: str) -> dict[str, Any]:
    grouped = defaultdict(list)
    for outcome in outcomes:
        grouped[getattr(outcome, key)].append(outcome)
    return {name: _tally(members) for name, members in grouped.items()}


def _title(benchmark: Benchmark, crashed: int) -> str:
    """For the model card, where a part of a benchmark must not pass for the whole."""
    given = benchmark.settings.model_dump(exclude=set(EXECUTION_OPTIONS), exclude_defaults=True)
    notes = [f"{key} {', '.join(value) if isinstance(value, tuple) else value}" for key, value in given.items()]
    notes += [f"{crashed} crashed and left out"] if crashed else []
    return benchmark.name + (f" ({'; '.join(notes)})" if notes else "")
