"""Plays episodes in worker processes. Unlike `run_processes`, it outlives a worker that dies or hangs."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from wamkit.configs.errors import UserError
from wamkit.configs.system.signals import STOP_SIGNALS
from wamkit.launchers.local.processes import die_with_parent
from wamkit.pipeline.evaluation.benchmark import Episode, Scene
from wamkit.pipeline.evaluation.results import Outcome
from wamkit.pipeline.evaluation.rollout import EpisodeRunner


def play_all(
    player: EpisodeRunner, episodes: Sequence[Episode], count: int, stop: threading.Event
) -> Generator[Outcome, None, None]:
    """Outcomes as they come, until all have or `stop` is set."""
    waiting: dict[Scene, deque[Episode]] = {}
    for episode in episodes:
        waiting.setdefault(episode.scene, deque()).append(episode)
    workers: list[_Worker] = []
    try:
        while (workers or waiting) and not stop.is_set():
            while waiting and len(workers) < count:
                workers.append(_Worker(player, _take(waiting, None, workers)))
            wait([worker.pipe for worker in workers], timeout=0.2)
            for worker in list(workers):
                if not (outcome := worker.poll(player.benchmark.settings.timeout)) or stop.is_set():
                    continue
                yield outcome
                if waiting and outcome.outcome != "crash":
                    worker.give(_take(waiting, worker.episode.scene, workers))
                else:
                    worker.end()
                    workers.remove(worker)
    finally:
        for worker in workers:
            worker.end()


def _take(waiting: dict[Scene, deque[Episode]], scene: Scene | None, workers: Sequence["_Worker"]) -> Episode:
    """A simulator takes seconds to make, so a worker stays with its scene, and then takes one that is free."""
    if scene is None or scene not in waiting:
        taken = {worker.episode.scene for worker in workers}
        scene = next((s for s in waiting if s not in taken), None) or max(waiting, key=lambda s: len(waiting[s]))
    episode = waiting[scene].popleft()
    if not waiting[scene]:
        del waiting[scene]
    return episode


class _Worker:
    def __init__(self, player: EpisodeRunner, episode: Episode) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(player, theirs))
        self.process.start()
        theirs.close()
        self.give(episode)

    def give(self, episode: Episode) -> None:
        self.episode, self._waits_for, self._since = episode, "simulator", time.monotonic()
        with suppress(ConnectionError):  # `poll` tells of its death
            self.pipe.send(episode)

    def poll(self, timeout: float) -> Outcome | None:
        try:
            while self.pipe.poll():
                if isinstance(message := self.pipe.recv(), UserError):
                    raise message
                if isinstance(message, Outcome):
                    return message
                self._waits_for, self._since = message, time.monotonic()
        except (EOFError, ConnectionError):
            self.process.join(5)
            status = self.process.exitcode or 0
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            return Outcome.of(self.episode, outcome="crash", error=f"the simulator's process ended with {cause}")
        if time.monotonic() - self._since < timeout:
            return None
        if self._waits_for == "policy":
            raise UserError(f"the policy gave no answer in {timeout:g} s; if it is only slow, raise --timeout")
        return Outcome.of(self.episode, outcome="crash", error=f"the simulator hung for {timeout:g} s")

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _work(player: EpisodeRunner, pipe: Connection) -> None:
    # Ctrl-C and Slurm signal every process. The parent ends this one, which must not look like a crash.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Simulators chatter where the result is printed.
    with suppress(EOFError, ConnectionError):
        while True:
            episode = pipe.recv()
            try:
                pipe.send(player.play(episode, pipe.send))
            except UserError as error:
                pipe.send(error)
            except Exception:
                pipe.send(Outcome.of(episode, outcome="crash", error=traceback.format_exc(limit=-3).strip()))
