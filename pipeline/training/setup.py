"""The start of a job: it takes the run's folder, and then brings the right tensors into the engine."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from wamkit.checkpoints import cleanup, store
from wamkit.checkpoints.lock import RunLock
from wamkit.checkpoints.reading import verify
from wamkit.checkpoints.tensors import Shapes, check_shapes
from wamkit.configs.data import DataSettings
from wamkit.configs.errors import CorruptFile, UserError
from wamkit.configs.load import validate
from wamkit.configs.settings import Settings
from wamkit.configs.spec import TOKEN_SIZE
from wamkit.data_prep.shards.summary import training_warnings
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.sets import open_sets
from wamkit.pipeline.data.splits import Role
from wamkit.pipeline.runtime.compile_cache import compile_cache
from wamkit.pipeline.training.frozen import freeze_base, initial_lora_factor
from wamkit.pipeline.training.initial_weights import InitialWeights, open_initial_weights
from wamkit.pipeline.training.ranks import Ranks
from wamkit.pipeline.training.resume import Session, plan_session, run_dir_of
from wamkit.pipeline.training.schedule import Batching, plan_batches, zero_stage
from wamkit.pipeline.training.teacher import TEACHER, store_teacher
from wamkit.pipeline.training.transfer import broadcast_load

if TYPE_CHECKING:
    from wamkit.pipeline.training.engine import Engine

log = logging.getLogger(__name__)


def open_session(settings: Settings, ranks: Ranks, lock: RunLock, stack: ExitStack) -> Session:
    """Takes the run's folder for this job, and returns what the job will do. Only rank 0 calls it.

    Args:
        settings: The job's settings.
        ranks: The job's ranks.
        lock: The lock on the run's folder.
        stack: The lock is held until this closes.
    """
    # Everything is checked before the lock is taken, so that a mistake leaves no folder behind.
    batching = plan_batches(settings, ranks.world)
    session = plan_session(settings)
    initial = None
    if session.checkpoint is None:
        session, initial = _choose_start(settings, session)
    lock.refuse_if_held()
    # This comes before the lock is written, since what a failed save has left may be what fills the disk.
    cleanup.discard_unfinished(lock.run_dir)
    stack.enter_context(lock)
    if store.latest_checkpoint(lock.run_dir) != session.checkpoint:
        # The lock's last holder saved while we waited for it.
        initial = None
        session = plan_session(settings)

    if session.checkpoint and session.progress.step == session.run.steps:
        try:
            # The weights are read once here. No rank will load them, and an export could not mend any damage.
            verify(session.checkpoint.tensors(session.run.kinds[0]))
            log.info("%s has finished its %d steps.", settings.run.dir, session.run.steps)
            return session
        except CorruptFile as error:
            session = _fall_back(settings, session, str(error))
    _log_plan(settings, session, initial, batching, ranks)

    run = session.run
    step = session.progress.step
    if initial and (settings.model.lora_rank or settings.model.freeze_video):
        run = run.model_copy(update={"adapter": freeze_base(lock.run_dir, run.spec, settings, initial.read)})
    if initial and settings.distills:
        run = run.model_copy(update={"teacher": store_teacher(lock.run_dir, run, settings, initial.read)})
    saved_step = store.saved_step(lock.run_dir)
    if saved_step > step:
        log.warning("The checkpoint of step %d is gone or damaged, so the run goes on from step %d.", saved_step, step)
    cleanup.set_aside_after(lock.run_dir, step)
    store.write_run(lock.run_dir, run, step)
    return session._replace(run=run)


def _open_initial_weights(settings: Settings, run: store.Run) -> InitialWeights:
    init = run.init_checkpoint or settings.model.init
    return open_initial_weights(init, run.spec, settings.run.seed, robot=run.robot)


def _choose_start(settings: Settings, session: Session) -> tuple[Session, InitialWeights]:
    """Opens a new run's weights. Returns them, and the session with what it takes over from a run in `model.init`."""
    initial = _open_initial_weights(settings, session.run)
    if initial.checkpoint_url is None:
        return session, initial
    _warn_of_seen_validation(settings, store.read_checkpoint(initial.checkpoint_url).manifest.run)
    spec = session.run.spec
    if settings.data.statistics == "training":
        spec, lines = initial.robots.keep_statistics()
        initial = initial._replace(summary="\n".join([initial.summary, *lines]))
    # That run may save again at any moment, and all ranks must read the same checkpoint.
    run = session.run.model_copy(update={"spec": spec, "init_checkpoint": initial.checkpoint_url})
    return session._replace(run=run), initial


def _warn_of_seen_validation(settings: Settings, earlier: store.Run) -> None:
    """Warns if the `earlier` run, which this one starts from, trained on demos that this one validates on."""
    if not settings.data.validation_share:
        return
    try:
        data = validate(DataSettings, earlier.settings["data"])
        before = TrainingData(data, earlier.settings["run"]["seed"], earlier.data_version, earlier.data_fingerprint)
    except (UserError, OSError):
        log.warning("The shards of model.init cannot be read, so it may have trained on this run's validation demos.")
        return
    held_out = TrainingData(settings.data, settings.run.seed).episodes_with(Role.VALIDATION)
    if seen := held_out & before.episodes_with(Role.DEMO):
        log.warning(
            "model.init has trained on %d of the %d validation demos, so the held-out figures will look too good. "
            "With that run's data.shards and seed, its split is kept.",
            *(len(seen), len(held_out)),
        )


def _log_plan(
    settings: Settings, session: Session, initial: InitialWeights | None, batching: Batching, ranks: Ranks
) -> None:
    run = session.run
    log.info(run.data_summary)
    for shards in open_sets(settings.data, run.data_version):
        for line in training_warnings(shards.manifest):
            log.warning("%s", line)
    if initial:
        log.info(initial.summary)
    else:
        log.info("\n".join([f"Resuming after step {session.progress.step}.", *session.changes]))
    log.info(
        f"{run.steps:,} steps of {settings.train.global_batch} samples on {ranks.world} × {ranks.device.type}: "
        f"{batching.accumulation} × {batching.micro_batch} a rank, ZeRO {zero_stage(settings, batching)}, "
        f"tensor {ranks.tensor_size}, {settings.train.precision}."
    )
    if settings.train.precision == "fp8" and ranks.device.type == "cpu":
        log.warning("A CPU only emulates FP8: it shows the rounding, and is slower than bf16.")
    if settings.model.width < TOKEN_SIZE:
        log.warning(
            f"model.width={settings.model.width} is below the {TOKEN_SIZE} values of a video token, so the model "
            "cannot remove all of the noise, and will not imagine a clean future. Use 256 or more for that."
        )


def _fall_back(settings: Settings, session: Session, damage: str) -> Session:
    """Sets aside the damaged checkpoint of `session`, and returns the session that goes on from the one before."""
    run_dir = run_dir_of(settings)
    step = session.progress.step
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
    """Loads the last whole checkpoint into `engine`, or else the weights of `model.init`. All ranks must call it.

    Returns:
        The session that was loaded. It is older than `session` if that one's checkpoint is damaged.
    """
    ranks = engine.ranks
    if session.run.adapter:
        base = session.run.adapter.base(run_dir_of(settings))
        engine.load_frozen(broadcast_load(base.__getitem__, engine.frozen_shapes, ranks))

    def load(readers: dict[str, Callable[[str], Tensor]], updates: int) -> None:
        if teacher := session.run.teacher:
            readers[TEACHER] = teacher.weights.base(run_dir_of(settings)).__getitem__
        engine.load({kind: broadcast_load(read, engine.shapes, ranks) for kind, read in readers.items()}, updates)

    # Loading ends with a step that changes nothing, and that is where the blocks are compiled.
    cache = compile_cache(ranks.device, "train", *_compile_cache_key(engine, settings))
    with cache if engine.compiled else nullcontext():
        while session.checkpoint:
            reader = _CheckpointReader(session.checkpoint, engine.shapes)
            load({kind: partial(reader.read, kind) for kind in session.run.kinds}, session.progress.updates)
            damage = ranks.first_message(reader.damage)
            if not damage:
                return session
            session = ranks.run_on_rank0(partial(_fall_back, settings, session, damage))
        # A student and its moving average both start as their teacher.
        load(dict.fromkeys(("weights", session.run.kinds[0]), _initial_reader(engine, settings, session.run)), 0)
    return session


def _initial_reader(engine: "Engine", settings: Settings, run: store.Run) -> Callable[[str], Tensor]:
    """Returns a function that gives a new run's value of any trained tensor, LoRA's included."""
    initial = _open_initial_weights(settings, run)

    def read(name: str) -> Tensor:
        if ".lora_" in name:
            return initial_lora_factor(name, engine.shapes[name], settings.run.seed)
        return initial.read(name)

    return read


class _CheckpointReader:
    """Reads a checkpoint's tensors. Once it meets damage it notes that and gives zeros, since the other ranks wait."""

    def __init__(self, checkpoint: store.Checkpoint, shapes: Shapes) -> None:
        self.damage: str | None = None
        self._shapes = shapes
        try:
            self._tensors = {kind: checkpoint.tensors(kind) for kind in checkpoint.manifest.run.kinds}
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


def _compile_cache_key(engine: "Engine", settings: Settings) -> list[object]:
    """Returns all that decides which kernels are compiled."""
    inputs = engine.spec.inputs
    train = settings.train
    model = [engine.spec.architecture.model_dump(), settings.model.lora_rank, train.precision, train.attention]
    batch = [engine.batching.micro_batch, inputs.latent_size, inputs.text_len, train.action_draws]
    window = [inputs.latent_frames, inputs.horizon if inputs.action_dim else 0, settings.model.freeze_video]
    return [*model, *batch, *window, settings.parallel.tensor, engine.stage, settings.distills]
