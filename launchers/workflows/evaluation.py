"""Scores a policy in closed loop, on this machine.

A model is loaded once and served on loopback, so that it is scored exactly as any server is.
"""

import logging
import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from tqdm import tqdm

from wamkit.configs.errors import UserError, suggest
from wamkit.configs.evaluation import EvalSettings
from wamkit.configs.load import validate
from wamkit.configs.system.machine import usable_cores
from wamkit.configs.system.signals import Interrupted, on_stop_signal
from wamkit.launchers.local.pool import play_all
from wamkit.launchers.workflows.arguments import Url, as_url
from wamkit.launchers.workflows.model_source import LOADING_OPTIONS, ModelSource, given_options
from wamkit.launchers.workflows.serving import serving_privately
from wamkit.pipeline.evaluation.benchmark import BENCHMARKS, Episode
from wamkit.pipeline.evaluation.results import EvalFolder, summarize
from wamkit.pipeline.evaluation.rollout import EpisodeRunner
from wamkit.pipeline.evaluation.video import episodes_to_record, video_url
from wamkit.pipeline.simulators import robotwin

log = logging.getLogger(__name__)

MAX_DEFAULT_WORKERS = 8  # A LIBERO simulator takes 2 GB.
MAX_FIRST_CRASHES = 5  # If this many episodes crash before one finishes, the rest would crash too.
ROBOTWIN_OPTIONS = {"trials", "tasks", "groups", "protocol"}
ROBOTWIN_USAGE = (
    "RoboTwin plays its own episodes; give --benchmark robotwin --read DIR, "
    "and only --trials, --tasks, --groups or --protocol"
)


class EpisodesCrashed(UserError):
    """The simulator crashed in some episodes. `results` holds the scores of the others, as `results.json` does."""

    def __init__(self, results: dict[str, Any]) -> None:
        super().__init__("the simulator crashed in some episodes, which no rate counts; run again to retry them")
        self.results = results


def evaluate(
    model: Url, benchmark: str = "metaworld", *, out: Url, same_model: bool = False, **options: Any
) -> dict[str, Any]:
    """Plays a policy in a simulator and counts its successes, as `wam eval` does.

    Called again, it goes on from the episodes that `out` already holds.

    Args:
        model: A model folder, run, checkpoint or Hub name, or the `ws://` address of a server.
        benchmark: `metaworld`, `libero`, `libero-plus`, the name of an installed benchmark, or `module:Name`.
        out: The folder for `results.json`, and for a file for each episode.
        same_model: Go on in `out` with a server that cannot say which model it has.
        **options: The options of `wam eval`, with underscores: `trials=5`, `tasks=["door-open"]`, `device="cpu"`.

    Returns:
        The content of `results.json`, with `success_rate` from 0 to 1, `interval`, `tasks` and `outcomes`.

    Raises:
        UserError: An option is wrong, the model does not fit the benchmark, `out` holds another evaluation, or the
            simulator crashed in some episodes. In the last case, the error's `results` hold the other episodes.
        Interrupted: Ctrl-C or a signal stopped the work. The finished episodes are kept.
    """
    evaluation = Evaluation(as_url(model), benchmark, as_url(out), options, same_model)
    evaluation.play()
    return evaluation.write_results()


def read_robotwin(model: str, eval_result: str, out: str, options: dict[str, Any]) -> dict[str, Any]:
    """Writes and returns `results.json` in `out`, from what RoboTwin's own script has left in `eval_result`."""
    source, settings = _parse_options(model, options)
    if settings.model_fields_set - ROBOTWIN_OPTIONS:
        raise UserError(ROBOTWIN_USAGE)
    identity = source.identity("plain")
    folder = EvalFolder(out, identity)
    results = robotwin.read_results(eval_result, identity["model_id"], settings, source.acting_options()) | identity
    folder.write_results(results)
    return results


def _parse_options(model: str, options: dict[str, Any]) -> tuple[ModelSource, EvalSettings]:
    known = [*EvalSettings.model_fields, *LOADING_OPTIONS]
    for name in options:
        if name not in known:
            raise UserError(f"unknown option {name}; {suggest(name, known)}")
    given = {name: value for name, value in options.items() if name not in LOADING_OPTIONS and value is not None}
    return ModelSource(model, given_options(options)), validate(EvalSettings, given)


class Evaluation:
    """One model on one benchmark. Making it checks the arguments of `evaluate`, and loads no weights."""

    def __init__(self, model: str, benchmark: str, out: str, options: dict[str, Any], same_model: bool) -> None:
        if benchmark == "robotwin":
            raise UserError(ROBOTWIN_USAGE)
        self.model, self.settings = _parse_options(model, options)
        self.benchmark = BENCHMARKS.load(benchmark, "--benchmark")(self.settings)
        self.episodes = self.benchmark.episodes()
        if horizon := self.model.horizon():
            self.settings = self.benchmark.settings = self.settings.for_horizon(horizon)
        if self.settings.delay:
            self.settings.require_max_delay(self.model.max_delay())
        self._acting_options = self.model.acting_options()
        self.scenes = list(dict.fromkeys(episode.scene for episode in self.episodes))
        self.folder = EvalFolder(out, self.model.identity(self.benchmark.preset_class.name) | self.benchmark.rules)
        if self.folder.has_finished_any() and not self.folder.setup["model_id"] and not same_model:
            raise UserError(
                f"{out} has episodes already, and {model} does not say which model it has; "
                "use a new --out, or add --same-model if it still serves the same weights"
            )

    def play(self, share: tuple[int, int] = (0, 1)) -> None:
        """Plays the unfinished episodes of `share` (I of N) of the scenes, and stores each outcome."""
        index, count = share
        scenes = set(self.scenes[index::count])
        episodes = [episode for episode in self.episodes if episode.scene in scenes]
        if unfinished := [episode for episode in episodes if not self.folder.is_finished(episode)]:
            self._play_episodes(unfinished)

    def write_results(self) -> dict[str, Any]:
        """Writes and returns `results.json`, once every episode has an outcome. Raises EpisodesCrashed if any did."""
        results = summarize(self.benchmark, self.folder, self._acting_options)
        self.folder.write_results(results)
        if results["crashed"]:
            raise EpisodesCrashed(results)
        return results

    def _play_episodes(self, episodes: Sequence[Episode]) -> None:
        folder = self.folder
        workers = min(self.settings.workers or min(usable_cores(), MAX_DEFAULT_WORKERS), len(episodes))
        log.info("episodes to play: %d, by %d workers", len(episodes), workers)
        recorded = episodes_to_record(self.episodes, self.settings.videos)
        videos = {episode: video_url(folder.out, episode) for episode in recorded}
        stop = threading.Event()
        with (
            serving_privately(self.model, self.benchmark, workers) as (address, api_key),
            on_stop_signal(stop.set),
            closing(
                play_all(EpisodeRunner(self.benchmark, address, api_key, videos), episodes, workers, stop)
            ) as outcomes,
        ):
            for number, outcome in enumerate(tqdm(outcomes, total=len(episodes), unit="episode", disable=None), 1):
                folder.add(outcome)
                if outcome.error:
                    log.warning("%s crashed: %s", outcome.episode.name, outcome.error.splitlines()[-1])
                if number == MAX_FIRST_CRASHES and not folder.has_finished_any():
                    raise UserError(f"the first {number} episodes all crashed; their files in {folder.out} say more")
        if stop.is_set():
            raise Interrupted("stopped; the same command goes on from the finished episodes")
