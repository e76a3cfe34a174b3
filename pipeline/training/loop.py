"""One rank of a training job."""

import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any

from wamkit.checkpoints.folder import DTYPES
from wamkit.checkpoints.lock import RunLock
from wamkit.checkpoints.store import Progress
from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.pipeline.data.batches import training_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.model.batch import Batch, Noise
from wamkit.pipeline.runtime.counts import peak_flops, training_flops
from wamkit.pipeline.training.monitor import Monitor
from wamkit.pipeline.training.ranks import Ranks
from wamkit.pipeline.training.resume import Session, run_dir_of
from wamkit.pipeline.training.saver import Saver
from wamkit.pipeline.training.schedule import Batching, SampleNumbers, learning_rate, plan_batches
from wamkit.pipeline.training.setup import load_engine, open_session
from wamkit.pipeline.training.step import Report, summarise, take_step
from wamkit.pipeline.training.validation import validate

MAX_SKIPS = 3


def train(settings: Settings, ranks: Ranks, stop: threading.Event) -> bool:
    """Returns whether the run is finished. If `stop` is set on any rank, all save after that step and return."""
    with ExitStack() as stack:
        lock = RunLock(run_dir_of(settings))
        session = ranks.run_on_rank0(lambda: open_session(settings, ranks, lock, stack))
        if session.progress.step == session.run.steps:
            return True
        return Trainer(settings, ranks, session, lock, stack).run(stop)


class Trainer:
    def __init__(self, settings: Settings, ranks: Ranks, session: Session, lock: RunLock, stack: ExitStack) -> None:
        from wamkit.pipeline.training.engine import Engine  # DeepSpeed chooses its device when it is imported

        self.settings, self.ranks, self.lock = settings, ranks, lock
        batching = plan_batches(settings, ranks.world)
        version, fingerprint = session.run.data_version, session.run.data_fingerprint
        self.dataset = TrainingData(settings.data, settings.run.seed, version, fingerprint)
        # Before the engine, so that the loader's workers start while the weights are loaded.
        self.batches = stack.enter_context(closing(self._batches(session, batching)))
        peak = ranks.world * peak_flops(ranks.device, DTYPES[settings.train.weights])
        self.peak_samples = peak / training_flops(session.run.spec, settings.train.action_draws)

        self.engine = stack.enter_context(closing(Engine(session.run.spec, settings, batching, ranks)))
        loaded = load_engine(self.engine, session, settings)
        if loaded.progress != session.progress:
            self.batches.close()
            self.batches = stack.enter_context(closing(self._batches(loaded, batching)))
        run, self.progress, self.steps = loaded.run, loaded.progress, loaded.run.steps
        if not self.progress.step:
            # A validation that cannot work should fail now, not hours before the first checkpoint would be safe.
            validate(self.engine, self.dataset, settings, windows=1)
        self.monitor = None
        if ranks.is_first:
            self.monitor = stack.enter_context(closing(Monitor(settings, run, lock.run_dir, self.progress.step)))
        self.saver = Saver(lock.run_dir, run, settings.checkpoint.keep, ranks, self._before_commit)
        stack.callback(self.saver.close)

    def _batches(self, session: Session, batching: Batching) -> Generator[tuple[Batch, Noise], None, None]:
        run, train, on_gpu = session.run, self.settings.train, self.ranks.device.type == "cuda"
        numbers = SampleNumbers(
            batching, self.ranks.data_rank, session.progress.samples, run.steps * train.global_batch
        )
        seed, spec = self.settings.run.seed, run.spec
        return training_batches(
            self.dataset, spec.scaling, spec.architecture, seed, numbers, on_gpu, train.action_draws
        )

    def run(self, stop: threading.Event) -> bool:
        skips, stopping = 0, bool(self.ranks.gather([stop.is_set()]).any())
        while self.progress.step < self.steps and not stopping:
            line, stopping = self._step(stop)
            is_last = self.progress.step == self.steps
            skips = skips + 1 if line["skipped"] else 0
            if skips < MAX_SKIPS and (stopping or is_last or self._is_due(self.settings.checkpoint.every)):
                self.saver.begin(self.progress, self.engine.shapes, self.engine.gather)
            # A job that is about to be killed has no time to lose.
            if is_last or (self._is_due(self.settings.validation.every) and not stopping):
                line |= validate(self.engine, self.dataset, self.settings, self.settings.validation.windows)
            if self.monitor:
                self.monitor.record(line)
            if skips == MAX_SKIPS:
                self.saver.finish()
                raise UserError(
                    f"the loss or gradient was not finite in steps {line['step'] - MAX_SKIPS + 1} to {line['step']}; "
                    "they changed no weight. Check the data (`wam inspect --verify`), or lower train.lr"
                )
        self.saver.finish()
        return self.progress.step == self.steps

    def _step(self, stop: threading.Event) -> tuple[dict[str, Any], bool]:
        """The step's metrics, and whether any rank has been asked to stop."""
        self.lock.raise_if_taken()
        started, step, size = time.perf_counter(), self.progress.step + 1, self.settings.train.global_batch
        lr = learning_rate(self.settings.train, step, self.steps)
        report = take_step(self.engine, self.batches, lr)
        report = report._replace(wants_stop=stop.is_set(), pending_writes=self.saver.pending())
        reports = [Report._make(row) for row in self.ranks.gather(list(report)).tolist()]
        self.ranks.heartbeat()
        self.saver.advance(int(sum(report.pending_writes for report in reports)))

        line, rate = summarise(reports), size / (time.perf_counter() - started)
        self.progress = Progress(step=step, samples=step * size, updates=self.progress.updates + (not line["skipped"]))
        line = {"step": step, **line, "lr": lr, "samples_per_s": rate, "mfu": rate / self.peak_samples}
        return line, any(report.wants_stop for report in reports)

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.progress.step % every == 0

    def _before_commit(self) -> None:
        assert self.monitor is not None
        self.lock.confirm()
        # A resumed run does not take these steps again, so their lines must be safe first.
        self.monitor.metrics.store()
