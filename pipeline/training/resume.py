"""Decides whether a job begins a run or goes on with one, and refuses to go on with a different one."""

import json
import shlex
import uuid
from typing import Any, NamedTuple

from wamkit.checkpoints import store
from wamkit.checkpoints.store import Checkpoint, Progress, Run
from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.configs.system import storage
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.model.attention_backends import require_attention
from wamkit.pipeline.model.fp8 import require_fp8
from wamkit.pipeline.training.schedule import count_steps

# These change how a step is taken, and its result only by rounding.
EXECUTION_KEYS = ("micro_batch", "max_micro_batch", "activation_checkpointing", "compile", "attention")


class Session(NamedTuple):
    run: Run
    checkpoint: Checkpoint | None
    changes: list[str]  # those settings that may change on a resume, and did

    @property
    def progress(self) -> Progress:
        return self.checkpoint.manifest.progress if self.checkpoint else Progress()


def run_dir_of(settings: Settings) -> str:
    if settings.run.dir is None:
        raise UserError("give run.dir=URL, the folder for checkpoints and metrics")
    if storage.is_local(settings.run.dir) and storage.is_file(settings.run.dir):
        raise UserError(f"run.dir={settings.run.dir} is a file; name a folder")
    return storage.absolute(settings.run.dir)


def plan_session(settings: Settings, before: int | None = None) -> Session:
    """Checks the settings against the data and the last checkpoint, or the last `before` a step. Writes nothing."""
    run_dir, values = run_dir_of(settings), settings.model_dump(mode="json")
    if settings.train.precision == "fp8":
        require_fp8("train.precision=fp8", None)
    require_attention("train.attention", settings.train.attention)
    checkpoint = store.latest_checkpoint(run_dir, before)
    store.refuse_shared_checkpoints(run_dir, checkpoint.manifest.run.home if checkpoint else None)
    if checkpoint is None:
        if storage.exists(storage.join(run_dir, "metrics.jsonl")) and not storage.exists(f"{run_dir}/run.json"):
            raise UserError(f"{run_dir} holds another program's metrics.jsonl; choose another run.dir")
        dataset = TrainingData(settings.data, settings.run.seed)
        run = Run(
            id=uuid.uuid4().hex[:12],
            settings=values,
            spec=ModelSpec(architecture=settings.model.architecture, inputs=dataset.inputs, scaling=dataset.scaling()),
            data_version=dataset.version,
            data_fingerprint=dataset.fingerprint,
            data_summary=dataset.describe(),
            steps=count_steps(settings.train, dataset.epoch_size),
            home=storage.resolved(run_dir),
        )
        # A job that died before its first save is still the same run to Weights & Biases.
        if storage.exists(f"{run_dir}/run.json") and (earlier := store.read_run(run_dir)).settings == values:
            run = run.model_copy(update={"id": earlier.found_in(run_dir).id})
        return Session(run, None, [])

    run, step = checkpoint.manifest.run.found_in(run_dir), checkpoint.manifest.progress.step
    changes = changed_settings(run.settings, values)
    if refused := [line for key, line in changes.items() if defines_run(key)]:
        lines = [f"{run_dir} was trained with other settings:", *refused]
        then = _as_overrides(run.settings, [key for key in changes if defines_run(key) or key.startswith("train.")])
        raise UserError("\n".join([*lines, f"Choose another run.dir, or go on as it began by adding: {then}"]))
    dataset = TrainingData(settings.data, settings.run.seed, run.data_version, run.data_fingerprint)
    if dataset.fingerprint != run.data_fingerprint:
        raise UserError(
            f"{settings.data.shards} is not the data that {run_dir} was trained on; "
            "give that, or choose another run.dir.\n"
            f"Then ({run.data_fingerprint}): {run.data_summary}\nNow ({dataset.fingerprint}): {dataset.describe()}"
        )
    steps = count_steps(settings.train, dataset.epoch_size)
    if steps < step:
        raise UserError(f"{run_dir} is at step {step} of {run.steps}, past the {steps} steps that these settings give")
    if steps == step and (idle := [line for key, line in changes.items() if _shapes_updates(key)]):
        finished = f"{run_dir} has finished its {step} steps, so these settings would change nothing"
        raise UserError("\n".join([f"{finished}; choose another run.dir:", *idle]))
    told = [line for key, line in changes.items() if key.startswith(("train.", "parallel."))]
    return Session(run.model_copy(update={"settings": values, "steps": steps}), checkpoint, told)


def defines_run(key: str) -> bool:
    section, _, name = key.partition(".")
    is_data = section == "data" and name not in DataSettings.READING
    return is_data or section == "model" or key in ("run.seed", "train.global_batch")


def _shapes_updates(key: str) -> bool:
    section, _, name = key.partition(".")
    return section == "train" and name not in (*EXECUTION_KEYS, "steps", "epochs")


def with_defaults(stored: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A setting that is newer than the checkpoint had its default then."""
    return {name: values | stored.get(name, {}) for name, values in Settings().model_dump(mode="json").items()}


def _as_overrides(stored: dict[str, dict[str, Any]], keys: list[str]) -> str:
    values = with_defaults(stored)
    pairs = ((key, values[key.partition(".")[0]][key.partition(".")[2]]) for key in keys)
    return shlex.join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in pairs)


def changed_settings(old: dict[str, dict[str, Any]], new: dict[str, dict[str, Any]]) -> dict[str, str]:
    old = with_defaults(old)
    return {
        f"{section}.{name}": f"  {section}.{name}: {before} → {value}"
        for section, values in new.items()
        for name, value in values.items()
        if (before := old[section][name]) != value
    }
