"""Decides whether a job begins a run or resumes one, and refuses to resume a run with settings that redefine it."""

import json
import shlex
import uuid
from typing import Any, NamedTuple

from wamkit.checkpoints import cleanup, store
from wamkit.checkpoints.metrics import METRICS
from wamkit.checkpoints.store import Checkpoint, Progress, Run
from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.model.attention_backends import require_attention
from wamkit.pipeline.model.fp8 import require_fp8
from wamkit.pipeline.training.checks import check_controls, refuse_own_weights
from wamkit.pipeline.training.extensions import check_extensions
from wamkit.pipeline.training.schedule import count_steps
from wamkit.pipeline.training.teacher import student_spec

# These `train` settings change how a step is taken or watched. They change its result by rounding at most.
EXECUTION_KEYS = ("micro_batch", "max_micro_batch", "activation_checkpointing", "compile", "attention", "callbacks")
# Beside the `model` settings and most of `data`, these define a run.
DEFINING_KEYS = ("run.seed", "train.global_batch", "train.objective", "train.objective_args")

StoredSettings = dict[str, dict[str, Any]]


class Session(NamedTuple):
    """What one job will do: which run it trains, and from which checkpoint."""

    run: Run
    checkpoint: Checkpoint | None  # None in a new run
    changes: list[str]  # a line for each `train` or `parallel` setting that differs from the checkpoint's

    @property
    def progress(self) -> Progress:
        """How far the run had come before this job."""
        return self.checkpoint.manifest.progress if self.checkpoint else Progress()


def run_dir_of(settings: Settings) -> str:
    """Returns `run.dir` as an absolute path or URL. Raises a UserError if it is unset or names a file."""
    if settings.run.dir is None:
        raise UserError("give run.dir=URL, the folder for checkpoints and metrics")
    if storage.is_local(settings.run.dir) and storage.is_file(settings.run.dir):
        raise UserError(f"run.dir={settings.run.dir} is a file; name a folder")
    return storage.absolute(settings.run.dir)


def plan_session(settings: Settings, before: int | None = None) -> Session:
    """Checks the settings against the data and the last checkpoint, and says what a job would do. It writes nothing.

    Args:
        settings: The job's settings.
        before: If given, only the checkpoints before this step count.

    Raises:
        UserError: The settings cannot work, or they differ from the checkpoint's in a way that redefines the run.
    """
    run_dir = run_dir_of(settings)
    if settings.lacks_teacher:
        raise UserError("these settings are for distilling, which needs a teacher; give them to `wam distill MODEL`")
    if settings.train.precision == "fp8":
        require_fp8("train.precision=fp8", None)
    require_attention("train.attention", settings.train.attention)
    check_extensions(settings)
    checkpoint = store.latest_checkpoint(run_dir, before)
    # A run that has begun may since have been moved to the folder that it started from.
    if checkpoint is None or checkpoint.manifest.run.settings["model"]["init"] != settings.model.init:
        refuse_own_weights(settings.model.init, run_dir)
    cleanup.refuse_shared_checkpoints(run_dir, checkpoint.manifest.run.home if checkpoint else None)
    if checkpoint is None:
        return Session(_new_run(settings, run_dir), None, [])
    return _resumed_session(settings, run_dir, checkpoint)


def _new_run(settings: Settings, run_dir: str) -> Run:
    has_run_file = storage.exists(storage.join(run_dir, store.RUN))
    if not has_run_file and storage.exists(storage.join(run_dir, METRICS)):
        raise UserError(f"{run_dir} holds another program's metrics.jsonl; choose another run.dir")
    dataset = TrainingData(settings.data, settings.run.seed)
    check_controls(settings, dataset)
    run = Run(
        id=uuid.uuid4().hex[:12],
        settings=settings.model_dump(mode="json"),
        spec=student_spec(settings, dataset) if settings.distills else dataset.spec(settings.model.architecture),
        data_version=dataset.version,
        data_fingerprint=dataset.fingerprint,
        data_summary=dataset.describe(),
        steps=count_steps(settings.train, dataset.epoch_size),
        home=storage.resolved(run_dir),
        robot=dataset.robots[0] if settings.model.init and len(dataset.robots) == 1 else None,
    )
    if has_run_file:
        # A job that died before its first save is still the same run to Weights & Biases.
        earlier = store.read_run(run_dir)
        if earlier.settings == run.settings:
            return run.model_copy(update={"id": earlier.found_in(run_dir).id})
    return run


def _resumed_session(settings: Settings, run_dir: str, checkpoint: Checkpoint) -> Session:
    run = checkpoint.manifest.run.found_in(run_dir)
    step = checkpoint.manifest.progress.step
    values = settings.model_dump(mode="json")
    changes = changed_settings(run.settings, values)
    _refuse_redefinition(run, run_dir, changes)

    dataset = TrainingData(settings.data, settings.run.seed, run.data_version, run.data_fingerprint)
    if dataset.fingerprint != run.data_fingerprint:
        raise UserError(
            f"{format_list(settings.data.shard_urls)} is not the data that {run_dir} was trained on; "
            "give that, or choose another run.dir.\n"
            f"Then ({run.data_fingerprint}): {run.data_summary}\nNow ({dataset.fingerprint}): {dataset.describe()}"
        )
    check_controls(settings, dataset)
    steps = count_steps(settings.train, dataset.epoch_size)
    if steps != run.steps and run.first_steps is None:
        run = run.model_copy(update={"first_steps": run.steps})
    if steps < step:
        raise UserError(f"{run_dir} is at step {step} of {run.steps}, past the {steps} steps that these settings give")
    without_effect = [line for key, line in changes.items() if _affects_updates(key)]
    if steps == step and without_effect:
        finished = f"{run_dir} has finished its {step} steps, so these settings would change nothing"
        raise UserError("\n".join([f"{finished}; choose another run.dir:", *without_effect]))
    reported = [line for key, line in changes.items() if key.startswith(("train.", "parallel."))]
    return Session(run.model_copy(update={"settings": values, "steps": steps}), checkpoint, reported)


def _refuse_redefinition(run: Run, run_dir: str, changes: dict[str, str]) -> None:
    if run.teacher and "model.init" in changes:
        teacher = run.settings["model"]["init"]
        raise UserError(f"{run_dir} distils {teacher}; give that teacher to `wam distill`, or choose another run.dir")
    if refused := [line for key, line in changes.items() if defines_run(key)]:
        keys_to_restore = [key for key in changes if defines_run(key) or key.startswith("train.")]
        remedy = f"Choose another run.dir, or go on as it began by adding: {_as_overrides(run, keys_to_restore)}"
        raise UserError("\n".join([f"{run_dir} was trained with other settings:", *refused, remedy]))


def defines_run(key: str) -> bool:
    """Returns whether the setting `key` must stay the same when a run is resumed."""
    section, _, name = key.partition(".")
    selects_data = section == "data" and name not in DataSettings.READING
    return selects_data or section == "model" or key in DEFINING_KEYS


def _affects_updates(key: str) -> bool:
    section, _, name = key.partition(".")
    return section == "train" and name not in (*EXECUTION_KEYS, "steps", "epochs")


def with_defaults(stored: StoredSettings) -> StoredSettings:
    """Returns the `stored` settings of a run, with the default for each setting that is newer than the run."""
    defaults = Settings().model_dump(mode="json")
    return {section: values | stored.get(section, {}) for section, values in defaults.items()}


def _as_overrides(run: Run, keys: list[str]) -> str:
    """Returns the command-line words that give `keys` the values which they had in `run`."""
    stored = with_defaults(run.settings)
    words = []
    for key in keys:
        section, _, name = key.partition(".")
        value = stored[section][name]
        words.append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    return shlex.join(words)


def changed_settings(old: StoredSettings, new: StoredSettings) -> dict[str, str]:
    """Returns a line such as `  train.lr: 0.1 → 0.2` for each key whose value differs between `old` and `new`."""
    old = with_defaults(old)
    changes = {}
    for section, values in new.items():
        for name, value in values.items():
            if old[section][name] != value:
                changes[f"{section}.{name}"] = f"  {section}.{name}: {old[section][name]} → {value}"
    return changes
