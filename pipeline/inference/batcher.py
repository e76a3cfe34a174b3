"""One thread that runs the policy on whatever requests are waiting."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from wamkit.configs.errors import UserError
from wamkit.pipeline.inference import wire
from wamkit.pipeline.inference.observation import PreparedObservation, blank_observation
from wamkit.pipeline.inference.policy import Observation, Policy, require_finite
from wamkit.pipeline.inference.presets import ClientAdapter
from wamkit.pipeline.runtime.device import explain_out_of_memory, stop_openmp_threads

log = logging.getLogger(__name__)


class PendingRequest(NamedTuple):
    data: bytes | str
    answer: Future[dict[str, Any]]  # or a UserError, for that client alone
    request: PreparedObservation | None = None  # if it has been prepared aside


class Batcher:
    """It never waits for a batch to fill: requests gather while the one before runs, so a lone robot loses no time."""

    def __init__(self, policy: Policy, adapter: ClientAdapter) -> None:
        self.policy, self.adapter, self.max_batch = policy, adapter, adapter.settings.max_batch
        self._jobs: SimpleQueue[PendingRequest | None] = SimpleQueue()
        self._aside = ThreadPoolExecutor(1)

    def submit(self, data: bytes | str) -> Future[dict[str, Any]]:
        job = PendingRequest(data, Future())
        self._jobs.put(job)
        return job.answer

    @contextmanager
    def running(self) -> Iterator[None]:
        """Entered once the policy is warm."""
        stop_openmp_threads()  # which loading the model has left
        warm: Future[None] = Future()
        thread = Thread(target=self._work, args=[warm], daemon=True)
        thread.start()
        try:
            warm.result()
            yield
        finally:
            self._jobs.put(None)
            thread.join()
            self._aside.shutdown(cancel_futures=True)

    def _work(self, warm: Future[None]) -> None:
        # In this thread, since CUDA's libraries set themselves up for each thread.
        try:
            with explain_out_of_memory("give a lower --max-batch, or --text-device cpu"):
                self._warm_up()
        except Exception as error:
            warm.set_exception(error)
            return
        warm.set_result(None)
        while True:
            jobs = [self._jobs.get()]
            while len(jobs) < self.max_batch and not self._jobs.empty():
                jobs.append(self._jobs.get())
            self._answer([job for job in jobs if job and (job.request or job.answer.set_running_or_notify_cancel())])
            if None in jobs:
                return

    def _warm_up(self) -> None:
        self.policy.warm_up(self.max_batch)
        self.policy.act(*blank_observation(self.policy.spec, self.adapter.settings.prompt or "warm up"))

    def _answer(self, jobs: Sequence[PendingRequest]) -> None:
        start, ready = time.perf_counter(), []
        for job in jobs:
            with _failing([job]):
                if request := job.request or self._prepare(job):
                    ready.append((job, request))
        if not ready:
            return
        jobs, requests = zip(*ready, strict=True)
        with _failing(jobs):
            chunks = self.policy.run(requests)
            timing = {"infer_ms": 1000 * (time.perf_counter() - start), "batch": len(jobs)}
            for job, actions in zip(jobs, chunks, strict=True):
                with _failing([job]):
                    reply = self.adapter.reply(require_finite(actions))
                    job.answer.set_result({"actions": reply, "server_timing": dict(timing)})

    def _prepare(self, job: PendingRequest) -> PreparedObservation | None:
        """None for a new instruction: it is encoded in another thread, while the other robots are served."""
        observation = self.adapter.observation(wire.unpack(job.data))
        if self.policy.knows(observation.instruction):
            return self.policy.prepare(observation)
        self._aside.submit(self._prepare_aside, job, observation)
        return None

    def _prepare_aside(self, job: PendingRequest, observation: Observation) -> None:
        with _failing([job]):
            self._jobs.put(job._replace(request=self.policy.prepare(observation)))
        stop_openmp_threads()


@contextmanager
def _failing(jobs: Sequence[PendingRequest]) -> Iterator[None]:
    """A fault in the block becomes the answer of those jobs, and the server goes on."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, UserError):
            log.exception("a request failed")
        # A new error, without the traceback that would keep the request's images alive.
        message = str(error) if isinstance(error, UserError) else "the server failed on this request; see its log"
        for job in jobs:
            job.answer.set_exception(UserError(message))
