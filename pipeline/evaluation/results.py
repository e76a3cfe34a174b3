"""An evaluation's folder. It holds a file for each episode, which lets the evaluation continue, and `results.json`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Self

from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EXECUTION_OPTIONS
from wamkit.configs.load import validate
from wamkit.configs.system import storage
from wamkit.pipeline.evaluation.benchmark import Benchmark, Episode, Scene
from wamkit.pipeline.evaluation.chunks import Jumps

VERSION = 2
Z_95 = 1.959964  # A normal variable is within this many standard deviations 95% of the time.


class Outcome(Frozen):
    """How one episode ended. A crash is the simulator's fault, and counts in no success rate."""

    task: str
    group: str
    trial: int
    outcome: Literal["success", "failure", "crash"]
    steps: int | None = None
    jumps: Jumps | None = None
    prefix: bool | None = None  # under a delay, whether the policy was sent the actions that it had to continue
    instruction: str | None = None
    renderer: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, episode: Episode, **fields: Any) -> Self:
        """Returns the outcome of `episode`, given its other `fields`."""
        return cls(**episode.scene._asdict(), trial=episode.trial, **fields)

    @property
    def episode(self) -> Episode:
        """The episode that had this outcome."""
        return Episode(Scene(self.task, self.group), self.trial)


class EvalFolder:
    """The folder of one evaluation, with the outcomes that it holds so far.

    Each episode's file repeats the setup, so that jobs share no file and two setups can never be mixed.

    Args:
        out: The folder's URL.
        setup: Everything that the outcomes depend on: the model's identity and the benchmark's rules.

    Raises:
        UserError: The folder holds episodes of another setup, or a `results.json` that is not wamkit's.
    """

    def __init__(self, out: str, setup: dict[str, Any]) -> None:
        self.out = out
        self.setup = setup
        self._episodes_url = storage.join(out, "episodes")
        self.results_url = storage.join(out, "results.json")
        read_results(out)  # This refuses a results.json that is not ours, which must not be overwritten.
        names = [name for name in storage.list_names(self._episodes_url) if name.endswith(".json")]
        with ThreadPoolExecutor(16) as threads:
            self.outcomes = {outcome.episode: outcome for outcome in threads.map(self._read, names) if outcome}

    def _read(self, name: str) -> Outcome | None:
        url = storage.join(self._episodes_url, name)
        content = _read_stored(url, "episode")
        setup = content.pop("setup", {})
        outcome = validate(Outcome, content, url)
        changed = [key for key in self.setup if setup.get(key) != self.setup[key]]
        if not changed:
            return outcome
        if outcome.outcome == "crash":  # Another version of the simulator may be the cure.
            return None
        key = changed[0]
        hint = " (options such as --action-steps change it)" if key == "model_id" else ""
        raise UserError(
            f"{self.out} has episodes with {key} {setup.get(key)}, not {self.setup[key]}{hint}; "
            "restore that, or use a new --out"
        )

    def is_finished(self, episode: Episode) -> bool:
        """Returns whether `episode` has succeeded or failed. One that crashed is played again."""
        return episode in self.outcomes and self.outcomes[episode].outcome != "crash"

    def has_finished_any(self) -> bool:
        """Returns whether any episode has succeeded or failed."""
        return any(map(self.is_finished, self.outcomes))

    def add(self, outcome: Outcome) -> None:
        """Stores `outcome`, in place of any earlier one of its episode."""
        url = storage.join(self._episodes_url, f"{outcome.episode.file_name}.json")
        storage.write_manifest(url, "episode", VERSION, {**outcome.model_dump(exclude_none=True), "setup": self.setup})
        self.outcomes[outcome.episode] = outcome

    def write_results(self, results: dict[str, Any]) -> None:
        """Stores `results` as `results.json`."""
        storage.write_manifest(self.results_url, "results", VERSION, results)


def read_results(out: str) -> dict[str, Any] | None:
    """Returns the content of `results.json` in the folder `out`, or None if there is none."""
    url = storage.join(out, "results.json")
    return _read_stored(url, "results") if storage.exists(url) else None


def _read_stored(url: str, kind: str) -> dict[str, Any]:
    content, version = storage.read_versioned_manifest(url, kind, VERSION)
    setup = content.get("setup", content)
    # Version 1 gave the name `paper` to the protocol that is now `paper-like`.
    if version == 1 and setup.get("protocol") == "paper":
        setup["protocol"] = "paper-like"
    setup.setdefault("delay", 0)  # Earlier releases had no such option.
    return content


def summarize(benchmark: Benchmark, folder: EvalFolder, acting_options: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of `results.json`, for a policy that was loaded with `acting_options`.

    Raises:
        UserError: `folder` lacks an episode of `benchmark`.
    """
    episodes = benchmark.episodes()
    if missing := [episode for episode in episodes if episode not in folder.outcomes]:
        raise UserError(f"{len(missing)} of {len(episodes)} episodes have not run, such as {missing[0].name}")
    outcomes = [folder.outcomes[episode] for episode in episodes]
    total = _tally(outcomes)
    if not benchmark.has_total({episode.scene for episode in episodes if folder.is_finished(episode)}):
        total |= {"success_rate": None, "interval": None}
    return {
        "title": _title(benchmark, acting_options, total["crashed"]),
        **total,
        **folder.setup,
        **_smoothness(outcomes),
        "groups": _tally_by(outcomes, "group"),
        "tasks": _tally_by(outcomes, "task"),
        "outcomes": [outcome.model_dump(exclude_none=True) for outcome in outcomes],
    }


def score(successes: int, episodes: int, crashed: int = 0) -> dict[str, Any]:
    """Returns the success rate, its interval and the counts. `episodes` does not include those that `crashed`."""
    return {
        "success_rate": successes / episodes if episodes else None,
        "interval": wilson(successes, episodes) if episodes else None,
        "successes": successes,
        "episodes": episodes,
        "crashed": crashed,
    }


def wilson(successes: int, episodes: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval for the success rate."""
    middle = successes + Z_95**2 / 2
    total = episodes + Z_95**2
    half = Z_95 * math.sqrt(successes * (episodes - successes) / episodes + Z_95**2 / 4)
    return round(max(0.0, (middle - half) / total), 6), round((middle + half) / total, 6)


def describe(results: dict[str, Any]) -> str:
    """Returns `results` as a table of the groups and the total. A single group of few tasks is shown by task."""
    by_task = len(results["groups"]) == 1 and len(results["tasks"]) <= 50 and results["success_rate"] is not None
    rows = [*results["tasks" if by_task else "groups"].items(), ("total", results)]
    width = max(len(name) for name, _ in rows)
    table = [f"{name:<{width}}  {_format_score(row)}" for name, row in rows]
    return "\n".join([results["title"], *table, *_describe_delay(results)])


def _describe_delay(results: dict[str, Any]) -> Iterator[str]:
    if not (results.get("delay") and results["jumps"]):
        return
    if not results["prefix"]:
        yield "The policy has no max_delay, so it was not told which actions were executed while it computed."
    between = results["jumps"]["between_chunks"]
    within = results["jumps"]["within_chunks"]
    if between is not None:
        comparison = "" if within is None else f", and moves by {within:.3g} a step within them"
        yield f"The action jumps by {between:.3g} where chunks meet{comparison}."


def _smoothness(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Returns the jumps of all finished episodes, or None if an earlier release played some, and recorded none."""
    finished = [outcome for outcome in outcomes if outcome.outcome != "crash"]
    jumps = [outcome.jumps for outcome in finished if outcome.jumps]
    is_complete = jumps and len(jumps) == len(finished)
    return {
        "prefix": any(outcome.prefix for outcome in finished),
        "jumps": Jumps.pooled(jumps).model_dump() if is_complete else None,
    }


def _format_score(row: dict[str, Any]) -> str:
    crashed = f"; {row['crashed']} more crashed" if row["crashed"] else ""
    if row["success_rate"] is None:
        return f"  none  until all tasks have run{crashed}"
    low, high = row["interval"]
    counts = f"{row['successes']} of {row['episodes']}"
    return f"{row['success_rate']:6.1%}  {counts}, 95% interval {low:.1%} to {high:.1%}{crashed}"


def _tally(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    kinds = [outcome.outcome for outcome in outcomes]
    return score(kinds.count("success"), len(kinds) - kinds.count("crash"), kinds.count("crash"))


def _tally_by(outcomes: Iterable[Outcome], key: str) -> dict[str, Any]:
    grouped = defaultdict(list)
    for outcome in outcomes:
        grouped[getattr(outcome, key)].append(outcome)
    return {name: _tally(members) for name, members in grouped.items()}


def _title(benchmark: Benchmark, acting_options: dict[str, Any], crashed: int) -> str:
    """Names the benchmark and every changed option, so that a part of it cannot pass for the whole on a model card."""
    options = benchmark.settings.model_dump(exclude=set(EXECUTION_OPTIONS), exclude_defaults=True)
    notes = name_options(options | acting_options)
    if crashed:
        notes.append(f"{crashed} crashed and left out")
    return f"{benchmark.name} ({'; '.join(notes)})" if notes else benchmark.name


def name_options(options: dict[str, Any]) -> list[str]:
    """Returns each of `options` with its value, as a title gives them."""
    return [f"{key} {', '.join(value) if isinstance(value, tuple) else value}" for key, value in options.items()]
