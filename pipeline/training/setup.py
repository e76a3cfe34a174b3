"""The start of a job: take the run's folder, then bring the right tensors into the engine."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from wamkit.checkpoints import cleanup, store
from wamkit.checkpoints.lock import RunLock
from wamkit.checkpoints.tensors import Shapes, check_shapes
from wamkit.configs.errors import CorruptFile, UserError
from wamkit.configs.settings import Settings
from wamkit.data_prep.shards.layout import read_version
from wamkit.data_prep.shards.summary import training_warnings
from wamkit.pipeline.runtime.compile_cache import compile_cache
from wamkit.pipeline.training.initial_weights import open_initial_weights
from wamkit.pipeline.training.lora import freeze_base, initial_lora_factor
from wamkit.pipeline.training.ranks import Ranks
from wamkit.pipeline.training.resume import Session, plan_session, run_dir_of
from wamkit.pipeline.training.schedule import plan_batches, zero_stage
from wamkit.pipeline.training.transfer import broadcast_load

if TYPE_CHECKING:
    from wamkit.pipeline.training.engine import Engine

log = logging.getLogger(__name__)


def open_session(settings: Settings, ranks: Ranks, lock: RunLock, stack: ExitStack) -> Session:
    """On rank 0, which holds the lock until `stack` closes."""
    # Checked before the lock is taken, so that a mistake leaves no folder behind.
    batching, session = plan_batches(settings, ranks.world), plan_session(settings)
    start = (
        None if session.checkpoint else open_initial_weights(settings.model.init, session.run.spec, settings.run.seed)
    )
    lock.refuse_if_held()
    # Before the lock is written, since what a failed save has left may be what fills the disk.
    cleanup.discard_unfinished(lock.run_dir)
    stack.enter_context(lock)
    if store.latest_checkpoint(lock.run_dir) != session.checkpoint:
        start, session = None, plan_session(settings)  # the lock's last holder saved while we waited for it
    if session.checkpoint and session.progress.step == session.run.steps:
        try:
            # No rank will load it, and an export that met the damage could not mend the run.
            deque(session.checkpoint.tensors().values(), maxlen=0)
            log.info("%s has finished its %d steps.", settings.run.dir, session.run.steps)
            return session
        except CorruptFile as error:
            session = fall_back(settings, session, str(error))
    run, step = session.run, session.progress.step
    log.info(run.data_summary)
    for line in training_warnings(read_version(str(settings.data.shards), run.data_version)):
        log.warning("%s", line)
    log.info(start.summary if start else "\n".join([f"Resuming after step {step}.", *session.changes]))
    log.info(
        f"{run.steps:,} steps of {settings.train.global_batch} samples on {ranks.world} × {ranks.device.type}: "
        f"{batching.accumulation} × {batching.micro_batch} a rank, ZeRO {zero_stage(settings, batching)}, "
        f"tensor {ranks.tensor}, {settings.train.precision}."
    )
    if settings.train.precision == "fp8" and ranks.device.type == "cpu":
        log.warning("A CPU only emulates FP8: it shows the rounding, and is slower than bf16.")
    if start and settings.model.lora_rank:
        run = run.model_copy(update={"adapter": freeze_base(lock.run_dir, run.spec, settings, start.read)})
    if (saved := store.saved_step(lock.run_dir)) > step:
        log.warning("The checkpoint of step %d is gone or damaged, so the run goes on from step %d.", saved, step)
    cleanup.set_aside_after(lock.run_dir, step)
    store.write_run(lock.run_dir, run, step)
    return session._replace(run=run)


def fall_back(settings: Settings, session: Session, damage: str) -> Session:
    """On rank 0: the session that goes on from the checkpoint before that of `session`, which is set aside."""
    run_dir, step = run_dir_of(settings), session.progress.step
    if min(store.committed_steps(run_dir)) == step:
        raise UserError(
            f"{damage}\n{run_dir} has no older checkpoint; restore one from a copy, or choose another run.dir"
        )
    older = plan_session(settings, before=step)
    log.warning("%s\nSo the run goes on from step %d.", damage, older.progress.step)
    cleanup.set_aside_after(run_dir, older.progress.step)
    store.write_run(run_dir, older.run, older.progress.step)
    return older


def load_engine(engine: "Engine", session: Session, settings: Settings) -> Session:
    """From the last whole checkpoint, or else from `model.init`. All ranks must call it. Returns what it has loaded."""
    run, seed, shapes, ranks = session.run, settings.run.seed, engine.shapes, engine.ranks
    if run.adapter:
        base = run.adapter.base(run_dir_of(settings))
        engine.load_frozen(broadcast_load(base.__getitem__, engine.frozen_shapes, ranks))

    def load(readers: dict[str, Callable[[str], Tensor]], updates: int) -> None:
        engine.load({kind: broadcast_load(read, shapes, ranks) for kind, read in readers.items()}, updates)

    # Loading ends with a step that changes nothing, and that is where the blocks are compiled.
    cache = compile_cache(ranks.device, "train", *_what_is_compiled(engine, settings))
    with cache if engine.compiled else nullcontext():
        while session.checkpoint:
            reader = _CheckpointReader(session.checkpoint, shapes)
            load({kind: partial(reader.read, kind) for kind in store.KINDS}, session.progress.updates)
            if not (damage := ranks.first_of(reader.damage)):
                return session
            session = ranks.run_on_rank0(partial(fall_back, settings, session, damage))
        read = open_initial_weights(settings.model.init, run.spec, seed).read
        load(
            {"weights": lambda name: initial_lora_factor(name, shapes[name], seed) if ".lora_" in name else read(name)},
            0,
        )
    return session


class _CheckpointReader:
    """Notes damage and gives zeros from then on, since the other ranks wait for each tensor that this one reads."""

    def __init__(self, checkpoint: store.Checkpoint, shapes: Shapes) -> None:
        self.damage: str | None = None
        self._shapes = shapes
        try:
            self._tensors = {kind: checkpoint.tensors(kind) for kind in store.KINDS}
        except CorruptFile as error:
            self.damage = str(error)
            return
        for tensors in self._tensors.values():
            check_shapes(shapes, tensors.shapes, checkpoint.url)

    def read(self, kind: str, name: str) -> Tensor:
        try:
            if not self.damage:
                return self._tensors[kind][name]
        except CorruptFile as error:
            self.damage = str(error)
        return torch.zeros(self._shapes[name])


def _what_is_compiled(engine: "Engine", settings: Settings) -> list[object]:
    inputs, train = engine.spec.inputs, settings.train
    model = [engine.spec.architecture.model_dump(), settings.model.lora_rank, train.precision, train.attention]
    batch = [engine.batching.micro_batch, inputs.latent_size, inputs.text_len, train.action_draws]
    return [*model, *batch, settings.parallel.tensor, engine.stage]
