"""Plays episodes in worker processes. Unlike `run_processes`, it outlives a worker that dies or hangs."""

import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait

from wamkit.configs.errors import UserError
from wamkit.configs.system.processes import describe_exit, start_child
from wamkit.configs.system.signals import STOP_SIGNALS
from wamkit.pipeline.evaluation.benchmark import Episode, Scene
from wamkit.pipeline.evaluation.results import Outcome
from wamkit.pipeline.evaluation.rollout import EpisodeRunner


def play_all(
    runner: EpisodeRunner, episodes: Sequence[Episode], count: int, stop: threading.Event
) -> Generator[Outcome, None, None]:
    """Plays `episodes` in `count` workers, and yields each outcome as it comes. It ends early once `stop` is set."""
    waiting: dict[Scene, deque[Episode]] = {}
    for episode in episodes:
        waiting.setdefault(episode.scene, deque()).append(episode)
    workers: list[_Worker] = []
    try:
        while (workers or waiting) and not stop.is_set():
            while waiting and len(workers) < count:
                workers.append(_Worker(runner, _next_episode(waiting, None, workers)))
            wait([worker.pipe for worker in workers], timeout=0.2)
            for worker in list(workers):
                outcome = worker.poll(runner.benchmark.settings.timeout)
                if not outcome or stop.is_set():
                    continue
                yield outcome
                if waiting and outcome.outcome != "crash":
                    worker.assign(_next_episode(waiting, worker.episode.scene, workers))
                else:
                    worker.close()
                    workers.remove(worker)
    finally:
        for worker in workers:
            worker.close()


def _next_episode(waiting: dict[Scene, deque[Episode]], scene: Scene | None, workers: Sequence["_Worker"]) -> Episode:
    """A simulator takes seconds to make, so a worker stays with its scene, and then takes one that is free."""
    if scene is None or scene not in waiting:
        taken = {worker.episode.scene for worker in workers}
        free = next((other for other in waiting if other not in taken), None)
        scene = free or max(waiting, key=lambda other: len(waiting[other]))
    episode = waiting[scene].popleft()
    if not waiting[scene]:
        del waiting[scene]
    return episode


class _Worker:
    """The parent's end of one worker process."""

    def __init__(self, runner: EpisodeRunner, episode: Episode) -> None:
        self.pipe, theirs = Pipe()
        self.process = start_child(_play_episodes, runner, theirs)
        theirs.close()
        self.assign(episode)

    def assign(self, episode: Episode) -> None:
        self.episode = episode
        self._note_waiting_for("simulator")
        with suppress(ConnectionError):  # `poll` reports its death.
            self.pipe.send(episode)

    def poll(self, timeout: float) -> Outcome | None:
        """Returns the episode's outcome, or None while it is being played."""
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, UserError):
                    raise message
                if isinstance(message, Outcome):
                    return message
                self._note_waiting_for(message)
        except (EOFError, ConnectionError):
            self.process.join(5)
            return _crash(self.episode, f"the simulator's process {describe_exit(self.process.exitcode or 0)}")
        if time.monotonic() - self._since < timeout:
            return None
        if self._waits_for == "policy":
            raise UserError(f"the policy gave no answer in {timeout:g} s; if it is only slow, raise --timeout")
        return _crash(self.episode, f"the simulator hung for {timeout:g} s")

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def _note_waiting_for(self, what: str) -> None:
        self._waits_for = what
        self._since = time.monotonic()


def _crash(episode: Episode, cause: str) -> Outcome:
    return Outcome.of(episode, outcome="crash", error=cause)


def _play_episodes(runner: EpisodeRunner, pipe: Connection) -> None:
    # Ctrl-C and Slurm signal every process. The parent ends this one, which must not look like a crash.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Simulators chatter on stdout, where the result is printed.
    with suppress(EOFError, ConnectionError):
        while True:
            episode = pipe.recv()
            try:
                pipe.send(runner.play(episode, pipe.send))
            except UserError as error:
                pipe.send(error)
            except Exception:
                pipe.send(_crash(episode, traceback.format_exc(limit=-3).strip()))
