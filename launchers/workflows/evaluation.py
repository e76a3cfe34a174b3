"""An evaluation on this machine. A model is loaded once and served on loopback, so it is scored as any server is."""

import logging
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from wamkit.configs.errors import UserError
from wamkit.configs.serve import Preset, ServeSettings
from wamkit.configs.system.machine import usable_cores
from wamkit.configs.system.signals import on_stop_signal
from wamkit.launchers.local.pool import play_all
from wamkit.pipeline.evaluation.benchmark import Benchmark, Episode
from wamkit.pipeline.evaluation.results import EvalFolder
from wamkit.pipeline.evaluation.rollout import EpisodeRunner
from wamkit.pipeline.evaluation.video import episodes_to_record, video_url
from wamkit.pipeline.inference.client import RemotePolicy, is_address

log = logging.getLogger(__name__)

MOST_DEFAULT_WORKERS = 8  # A LIBERO simulator takes 2 GB.
HOPELESS_CRASHES = 5


class ModelSource(NamedTuple):
    source: str
    loading: dict[str, Any]  # for `Policy.from_pretrained`


def identify(model: ModelSource, preset: Preset) -> dict[str, Any]:
    """What results record of the model. It loads no weights."""
    if not is_address(model.source):
        from wamkit.checkpoints.folder import read_model

        config = read_model(model.source, model.loading["revision"]).config
        return config.identity(model.loading["precision"], model.loading["clip"], model.loading["video_steps"])
    if any(model.loading.values()):
        raise UserError("a server has loaded its model already; give the loading options to `wam serve`")
    with closing(RemotePolicy(model.source)) as remote:
        if remote.metadata.get("preset", preset) != preset:
            raise UserError(f"this benchmark needs {model.source} to be started with --preset {preset}")
        return {key: remote.metadata.get(key) for key in ("weights_hash", "model_id")}


def play(model: ModelSource, benchmark: Benchmark, episodes: Sequence[Episode], ledger: EvalFolder) -> bool:
    """Whether it finished, rather than stopped on a signal."""
    workers = min(benchmark.settings.workers or min(usable_cores(), MOST_DEFAULT_WORKERS), len(episodes))
    log.info("episodes to play: %d, by %d workers", len(episodes), workers)
    filmed = episodes_to_record(benchmark.episodes(), benchmark.settings.videos)
    films, stop = {episode: video_url(ledger.out, episode) for episode in filmed}, threading.Event()
    with (
        _serving(model, benchmark, workers) as address,
        on_stop_signal(stop.set),
        closing(play_all(EpisodeRunner(benchmark, *address, films), episodes, workers, stop)) as outcomes,
    ):
        for number, outcome in enumerate(tqdm(outcomes, total=len(episodes), unit="episode", disable=None), 1):
            ledger.add(outcome)
            if outcome.error:
                log.warning("%s crashed: %s", outcome.episode.name, outcome.error.splitlines()[-1])
            if number == HOPELESS_CRASHES and not ledger.has_finished_any():
                raise UserError(f"the first {number} episodes all crashed; their files in {ledger.out} say more")
    if stop.is_set():
        log.warning("stopped; the same command goes on from the finished episodes")
    return not stop.is_set()


@contextmanager
def _serving(model: ModelSource, benchmark: Benchmark, workers: int) -> Iterator[tuple[str, str | None]]:
    """The policy's address and key."""
    if is_address(model.source):
        yield model.source, None
        return
    import torch

    from wamkit.checkpoints.folder import read_model
    from wamkit.pipeline.inference.policy import Policy
    from wamkit.pipeline.inference.server import Server

    spec = read_model(model.source, model.loading["revision"]).spec
    benchmark.require_actions(spec.inputs.action_dim, "this model")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, usable_cores() - workers))  # Idle threads would spin on the simulators' cores.
    key = secrets.token_hex()  # Other users of this machine can reach loopback.
    server = Server(spec, ServeSettings(port=0, preset=benchmark.preset, max_batch=workers, max_clients=999), key)
    with server.running(Policy.from_pretrained(model.source, **model.loading)):
        yield server.url, key
