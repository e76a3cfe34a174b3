"""The training loop, as one rank runs it."""

import threading
import time
from contextlib import ExitStack, closing
from typing import Any

from wamkit.checkpoints.folder import DTYPES
from wamkit.checkpoints.lock import RunLock
from wamkit.checkpoints.store import Progress, checkpoint_url
from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.pipeline.data.batches import Batches, training_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.runtime.counts import peak_flops, run_flops
from wamkit.pipeline.training.callback import CallbackRunner, RunInfo
from wamkit.pipeline.training.extensions import load_callbacks
from wamkit.pipeline.training.metrics import MetricsFile
from wamkit.pipeline.training.ranks import Ranks
from wamkit.pipeline.training.resume import Session, run_dir_of
from wamkit.pipeline.training.saver import Saver
from wamkit.pipeline.training.schedule import SampleNumbers, learning_rate, plan_batches
from wamkit.pipeline.training.setup import load_engine, open_session
from wamkit.pipeline.training.step import gather_reports, step_metrics, take_step
from wamkit.pipeline.training.validation import validate

MAX_SKIPS = 3  # This many skipped steps in a row end the run.


def train(settings: Settings, ranks: Ranks, stop: threading.Event) -> bool:
    """Runs this rank's part of a training job, which begins the run or resumes it. All ranks must call it.

    Args:
        settings: The run's settings.
        ranks: The job's ranks, from `join_ranks`.
        stop: If it is set on any rank, all ranks finish the step, save, and return.

    Returns:
        Whether the run has taken all of its steps.

    Raises:
        UserError: The settings or the data are wrong, the loss stays non-finite, or a callback has failed.
    """
    with ExitStack() as stack:
        lock = RunLock(run_dir_of(settings))
        session = ranks.run_on_rank0(lambda: open_session(settings, ranks, lock, stack))
        if session.progress.step == session.run.steps:
            return True
        return _Trainer(settings, ranks, session, lock, stack).run(stop)


class _Trainer:
    """Holds one rank's engine, data and saver, and takes the steps. `stack` closes all that it opens."""

    def __init__(self, settings: Settings, ranks: Ranks, session: Session, lock: RunLock, stack: ExitStack) -> None:
        # DeepSpeed chooses its device when it is imported.
        from wamkit.pipeline.training.distilling_engine import make_engine

        self.settings = settings
        self.ranks = ranks
        self.lock = lock
        self.batching = plan_batches(settings, ranks.world)
        run = session.run
        self.dataset = TrainingData(settings.data, settings.run.seed, run.data_version, run.data_fingerprint)
        # The batches come before the engine, so that the loader's workers start while the weights are loaded.
        self.batches = stack.enter_context(closing(self._batches(session)))
        flops = run_flops(run.spec, settings)
        peak = ranks.world * peak_flops(ranks.device, DTYPES[settings.train.weights])
        self.peak_samples_per_s = peak / flops

        self.engine = stack.enter_context(closing(make_engine(run.spec, settings, self.batching, ranks)))
        loaded = load_engine(self.engine, session, settings)
        if loaded.progress != session.progress:  # The last checkpoint was damaged, so an older one was loaded.
            self.batches.close()
            self.batches = stack.enter_context(closing(self._batches(loaded)))
        run = loaded.run
        self.progress = loaded.progress
        self.total_steps = run.steps
        self.first_steps = run.first_steps
        if not self.progress.step:
            # A validation that cannot work should fail now, and not hours later, before the first checkpoint is safe.
            validate(self.engine, self.dataset, settings, windows=1)

        self.metrics_file = None
        if ranks.is_rank0:
            self.metrics_file = stack.enter_context(closing(MetricsFile(lock.run_dir, self.progress.step)))
        info = RunInfo(settings, run.spec, lock.run_dir, run.id, self.progress.step, run.steps)
        self.callbacks = CallbackRunner(load_callbacks(settings) if ranks.is_rank0 else {}, info)
        self.saver = Saver(lock.run_dir, run, settings.checkpoint.keep, ranks, self._before_commit)
        stack.callback(self.saver.close)

    def run(self, stop: threading.Event) -> bool:
        """Trains until the last step or until `stop` is set, and returns whether the run is finished."""
        finished = False
        self.callbacks.call("on_start")
        try:
            self._take_steps(stop)
            finished = self.progress.step == self.total_steps
        finally:
            self._announce_checkpoints()
            self.callbacks.call("on_end", self.progress.step, finished)
        failure = self.ranks.first_message(self.callbacks.failure)
        if failure and finished:
            raise UserError(
                f"{failure}. The run is finished, and its last checkpoint is safe in {self.lock.run_dir}. "
                "No callback runs for a finished run, so do by hand what this one has left undone"
            )
        if failure:
            raise UserError(
                f"{failure}. Training stopped after step {self.progress.step}, and lost nothing. "
                "Mend the callback or take it out of train.callbacks, and run the command again"
            )
        return finished

    def _batches(self, session: Session) -> Batches:
        train = self.settings.train
        spec = session.run.spec
        total_samples = session.run.steps * train.global_batch
        numbers = SampleNumbers(self.batching, self.ranks.data_rank, session.progress.samples, total_samples)
        pin = self.ranks.device.type == "cuda"
        return training_batches(self.dataset, spec, self.settings.run.seed, numbers, pin, train.action_draws)

    def _take_steps(self, stop: threading.Event) -> None:
        skips = 0
        stopping = bool(self.ranks.gather([self._wants_stop(stop)]).any())
        while self.progress.step < self.total_steps and not stopping:
            metrics, stopping = self._step(stop)
            step = self.progress.step
            is_last = step == self.total_steps
            skips = skips + 1 if metrics["skipped"] else 0
            checkpoint = stopping or is_last or self._is_due(self.settings.checkpoint.every)
            milestone = self._is_due(self.settings.checkpoint.milestone_every or 0)
            if skips < MAX_SKIPS and (checkpoint or milestone):
                self.saver.begin(self.progress, self.engine.shapes, self.engine.gather, checkpoint, milestone)
            # A job that is about to be killed has no time for a validation.
            validating = is_last or (self._is_due(self.settings.validation.every) and not stopping)
            self._record(metrics, validating)
            if skips == MAX_SKIPS:
                self.saver.finish()
                raise UserError(
                    f"the loss or gradient was not finite in steps {step - MAX_SKIPS + 1} to {step}; "
                    "they changed no weight. Check the data (`wam inspect --verify`), or lower train.lr"
                )
        self.saver.finish()

    def _step(self, stop: threading.Event) -> tuple[dict[str, Any], bool]:
        """Takes one step. Returns its metrics, and whether any rank wants to stop."""
        self.lock.raise_if_taken()
        started = time.perf_counter()
        step = self.progress.step + 1
        train = self.settings.train
        batch_size = train.global_batch
        lr = learning_rate(train, step, self.total_steps, self.first_steps)

        report = take_step(self.engine, self.batches, lr)
        report = report._replace(wants_stop=self._wants_stop(stop), pending_writes=self.saver.pending())
        reports = gather_reports(report, self.ranks)
        self.ranks.heartbeat()
        self.saver.advance(int(sum(report.pending_writes for report in reports)))

        metrics = {"step": step, **step_metrics(reports), "lr": lr}
        for expert, peak in {"video": train.video_lr, "action": train.action_lr}.items():
            if peak:
                metrics[f"lr_{expert}"] = lr * train.rate_factors[expert]
        metrics["samples_per_s"] = batch_size / (time.perf_counter() - started)
        metrics["mfu"] = metrics["samples_per_s"] / self.peak_samples_per_s
        updates = self.progress.updates + (0 if metrics["skipped"] else 1)
        self.progress = Progress(step=step, samples=step * batch_size, updates=updates)
        return metrics, any(report.wants_stop for report in reports)

    def _record(self, metrics: dict[str, Any], validating: bool) -> None:
        """Validates if asked to, and hands the step's figures to `metrics.jsonl` and to the callbacks."""
        step = self.progress.step
        validation = None
        if validating:
            validation = validate(self.engine, self.dataset, self.settings, self.settings.validation.windows)
        if self.metrics_file:
            self.metrics_file.append(metrics | validation.metrics if validation else metrics)
        self.callbacks.call("on_step", step, metrics)
        if validation:
            self.callbacks.call("on_validation", step, validation.metrics, validation.picture)
        self._announce_checkpoints()

    def _announce_checkpoints(self) -> None:
        # Checkpoints are committed in the saver's thread, but callbacks only ever run in this one.
        for step in self.saver.newly_committed():
            self.callbacks.call("on_checkpoint", step, checkpoint_url(self.lock.run_dir, step))

    def _wants_stop(self, stop: threading.Event) -> bool:
        return stop.is_set() or self.callbacks.failure is not None

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.progress.step % every == 0

    def _before_commit(self) -> None:
        assert self.metrics_file is not None
        self.lock.confirm()
        # A resumed run does not take these steps again, so their lines must be safe first.
        self.metrics_file.store()
