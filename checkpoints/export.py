"""Turns a run's checkpoint into a model folder. It needs no GPU and no process group."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from wamkit.checkpoints.card import card_files
from wamkit.checkpoints.folder import CONFIG, Origin, Precision, read_model
from wamkit.checkpoints.folder_writer import check_target, write_model
from wamkit.checkpoints.formats.wan import base_model_name
from wamkit.checkpoints.metrics import read_metrics
from wamkit.checkpoints.store import Checkpoint, Run, committed_steps, find_checkpoint
from wamkit.configs.errors import CorruptFile, UserError, format_list
from wamkit.configs.spec import ModelSpec
from wamkit.configs.system import storage

# Only these settings are published, since others hold paths and bucket names.
_RECIPE_KEYS = {
    "run": ["seed"],
    "model": ["lora_rank", "lora_alpha"],
    "train": [
        "global_batch",
        "action_draws",
        "precision",
        "lr",
        "beta1",
        "beta2",
        "weight_decay",
        "warmup_share",
        "final_lr_share",
        "clip",
    ],
    "data": ["held_out", "video_only", "task_block", "demos_per_task", "validation_share", "weights", "video_share"],
}
_VALIDATION_METRICS = ("validation_loss", "action_mse", "mean_action_mse")


class StoredWeights(NamedTuple):
    """The weights of a checkpoint or a model folder, with all else that an export needs."""

    spec: ModelSpec
    origin: Origin
    tensors: Mapping[str, Tensor]
    precision: Precision  # that they were trained or stored in
    metrics: list[dict[str, Any]]


def export_model(run: str, out: str, step: int | None = None, precision: Precision | None = None) -> None:
    """Writes a model folder.

    Args:
        run: A run's folder, one of its checkpoints, or a model folder to convert.
        out: A new or empty folder, or one that holds an earlier export of the same run.
        step: The step of the checkpoint to take. By default it is the last.
        precision: `fp32` or `bf16`. By default it is the precision of training.

    Raises:
        UserError: There is no such checkpoint, it is damaged, or `out` holds something else.
    """
    if storage.resolved(run) == storage.resolved(out):
        raise UserError(f"--out is {run} itself; give a new or empty folder")
    run_dir = None if storage.exists(storage.join(run, CONFIG)) else run
    try:
        spec, origin, tensors, stored_precision, metrics = find_weights(run, step)
        precision = precision or stored_precision
        # Exporting a run again is how its model is brought up to date. A conversion has no such reason to replace one.
        old = None if run_dir else check_target(out, origin.id)
        if old and (old.origin, old.precision) != (origin, precision):
            raise UserError(f"{out} holds another step or precision of this model; give a new or empty folder")
        write_model(out, spec, origin, tensors, precision, partial(card_files, metrics=metrics), run_dir)
    except CorruptFile as error:
        steps = committed_steps(run)
        if len(steps) < 2:
            raise
        raise UserError(
            f"{error}\n{run} has other checkpoints: give another --step ({format_list(steps)}), "
            "or run `wam train` again, which goes on from the last whole one"
        ) from None


def check_export(run_dir: str, checkpoint: Checkpoint | None, out: str) -> None:
    """Refuses, before training, an `out` that the export would refuse after it. `checkpoint` is the run's last."""
    run_id = checkpoint.manifest.run.found_in(run_dir).id if checkpoint else ""
    check_target(out, run_id, run_dir)


def find_weights(url: str, step: int | None = None) -> StoredWeights:
    """Opens the weights of the run, checkpoint or model folder at `url`. For a run, `step` defaults to its last."""
    if storage.exists(storage.join(url, CONFIG)):
        model = read_model(url)
        config = model.config
        if step not in (None, config.origin.step):
            raise UserError(f"{url} is a model folder, and only a run has other steps")
        return StoredWeights(config.spec, config.origin, model.tensors(), config.precision, [])
    checkpoint = find_checkpoint(url, step)
    run = checkpoint.manifest.run
    step = checkpoint.manifest.progress.step
    metrics = [line for line in read_metrics(checkpoint.run_dir) if line["step"] <= step]
    precision: Precision = "fp32" if run.settings.get("train", {}).get("precision") == "fp32" else "bf16"
    return StoredWeights(run.spec, _origin(checkpoint, metrics), checkpoint.model_weights(), precision, metrics)


def _origin(checkpoint: Checkpoint, metrics: list[dict[str, Any]]) -> Origin:
    run = checkpoint.manifest.run
    step = checkpoint.manifest.progress.step
    last_line = metrics[-1] if metrics and metrics[-1]["step"] == step else {}
    return Origin(
        kind="run",
        id=run.found_in(checkpoint.run_dir).id,
        step=step,
        base_model=base_model_name(run.settings.get("model", {}).get("init"), run.spec.inputs.encoders.name),
        data=run.data_summary,
        recipe=_recipe(run),
        metrics={name: last_line[name] for name in _VALIDATION_METRICS if last_line.get(name) is not None},
    )


def _recipe(run: Run) -> dict[str, Any]:
    recipe: dict[str, Any] = {"train.steps": run.steps}
    for section, names in _RECIPE_KEYS.items():
        for name in names:
            value = run.settings.get(section, {}).get(name)
            if value not in (None, [], {}):
                recipe[f"{section}.{name}"] = value
    return recipe
