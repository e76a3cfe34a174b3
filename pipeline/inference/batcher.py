"""The thread that runs the policy on whatever requests are waiting."""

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
from wamkit.pipeline.inference.adapter import ClientAdapter
from wamkit.pipeline.inference.guards import require_finite
from wamkit.pipeline.inference.observation import Observation, PreparedObservation, blank_observation
from wamkit.pipeline.inference.policy import Policy
from wamkit.pipeline.runtime.device import explain_out_of_memory, stop_openmp_threads

log = logging.getLogger(__name__)


class _PendingRequest(NamedTuple):
    data: bytes | str
    reply: Future[dict[str, Any]]  # It fails with a UserError that concerns this client alone.
    prepared: PreparedObservation | None = None  # It is set if the text thread has prepared the request.


class Batcher:
    """Runs the clients' requests in batches, in a thread of its own.

    It never waits for a batch to fill. Requests gather while the previous batch runs, so a lone robot loses no time.
    """

    def __init__(self, policy: Policy, adapter: ClientAdapter) -> None:
        self.policy = policy
        self.adapter = adapter
        self.max_batch = adapter.settings.max_batch
        self._queue: SimpleQueue[_PendingRequest | None] = SimpleQueue()  # None tells the thread to stop.
        self._text_thread = ThreadPoolExecutor(1)

    def submit(self, data: bytes | str) -> Future[dict[str, Any]]:
        """Queues a client's packed message, and returns its future reply."""
        request = _PendingRequest(data, Future())
        self._queue.put(request)
        return request.reply

    @contextmanager
    def running(self) -> Iterator[None]:
        """Warms the policy up, and then answers requests during the block."""
        stop_openmp_threads()  # Loading the model has left them running.
        warm: Future[None] = Future()
        thread = Thread(target=self._work, args=[warm], daemon=True)
        thread.start()
        try:
            warm.result()
            yield
        finally:
            self._queue.put(None)
            thread.join()
            self._text_thread.shutdown(cancel_futures=True)

    def _work(self, warm: Future[None]) -> None:
        # Warming up happens in this thread, since CUDA's libraries set themselves up for each thread.
        try:
            with explain_out_of_memory("give a lower --max-batch, or --text-device cpu"):
                self._warm_up()
        except Exception as error:
            warm.set_exception(error)
            return
        warm.set_result(None)
        while True:
            waiting = [self._queue.get()]
            while len(waiting) < self.max_batch and not self._queue.empty():
                waiting.append(self._queue.get())
            self._answer([request for request in waiting if request and _claim(request)])
            if None in waiting:
                return

    def _warm_up(self) -> None:
        self.policy.warm_up(self.max_batch)
        self.policy.act(*blank_observation(self.policy.spec, self.adapter.settings.prompt or "warm up"))

    def _answer(self, requests: Sequence[_PendingRequest]) -> None:
        start = time.perf_counter()
        batch = []
        observations = []
        for request in requests:
            with _errors_sent_to([request]):
                if prepared := request.prepared or self._prepare(request):
                    batch.append(request)
                    observations.append(prepared)
        if not batch:
            return
        with _errors_sent_to(batch):
            chunks = self.policy.run(observations)
            timing = {"infer_ms": 1000 * (time.perf_counter() - start), "batch": len(batch)}
            for request, actions in zip(batch, chunks, strict=True):
                with _errors_sent_to([request]):
                    reply = self.adapter.reply(require_finite(actions))
                    request.reply.set_result(reply | {"server_timing": dict(timing)})

    def _prepare(self, request: _PendingRequest) -> PreparedObservation | None:
        """Returns None for a new instruction, which the text thread encodes while the other robots are served."""
        observation = self.adapter.observation(wire.unpack(request.data))
        if self.policy.is_cached(observation.instruction):
            return self.policy.prepare(observation)
        self._text_thread.submit(self._prepare_and_requeue, request, observation)
        return None

    def _prepare_and_requeue(self, request: _PendingRequest, observation: Observation) -> None:
        with _errors_sent_to([request]):
            self._queue.put(request._replace(prepared=self.policy.prepare(observation)))
        stop_openmp_threads()


def _claim(request: _PendingRequest) -> bool:
    """Marks `request` as running, and returns False if it was cancelled. A prepared one has been claimed before."""
    return request.prepared is not None or request.reply.set_running_or_notify_cancel()


@contextmanager
def _errors_sent_to(requests: Sequence[_PendingRequest]) -> Iterator[None]:
    """Makes an error in the block the reply to `requests`, so that the server goes on."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError):
            message = str(error)
        else:
            log.exception("a request failed")
            message = "the server failed on this request; see its log"
        for request in requests:
            # The error is a new one, since the old traceback would keep the request's images alive.
            request.reply.set_exception(UserError(message))
