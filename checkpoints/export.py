"""From a run's checkpoint to a model folder. It needs no GPU and no process group."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from wamkit.checkpoints.card import card_files
from wamkit.checkpoints.folder import CONFIG, Origin, Precision, check_target, read_model, write_model
from wamkit.checkpoints.metrics import read_metrics
from wamkit.checkpoints.store import Checkpoint, committed_steps, find_checkpoint
from wamkit.configs.errors import CorruptFile, UserError, format_list
from wamkit.configs.model import WAN
from wamkit.configs.spec import ModelSpec
from wamkit.configs.system import storage

# Only what is named here is published: other settings hold paths and bucket names.
RECIPE = {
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
VALIDATION = ("validation_loss", "action_mse", "mean_action_mse")


class Weights(NamedTuple):
    spec: ModelSpec
    origin: Origin
    tensors: Mapping[str, Tensor]
    precision: Precision  # of training
    metrics: list[dict[str, Any]]


def export_model(run: str, out: str, step: int | None = None, precision: Precision | None = None) -> None:
    """The weights keep the precision of training unless given another."""
    if storage.resolved(run) == storage.resolved(out):
        raise UserError(f"--out is {run} itself; give a new or empty folder")
    run_dir = None if storage.exists(storage.join(run, CONFIG)) else run
    try:
        spec, origin, tensors, trained, metrics = find_weights(run, step)
        precision = precision or trained
        # Exporting a run again is how its model is brought up to date. A conversion has no such reason to replace one.
        old = None if run_dir else check_target(out, origin.id)
        if old and (old.origin, old.precision) != (origin, precision):
            raise UserError(f"{out} holds another step or precision of this model; give a new or empty folder")
        write_model(out, spec, origin, tensors, precision, partial(card_files, metrics=metrics), run_dir)
    except CorruptFile as error:
        if len(steps := committed_steps(run)) < 2:
            raise
        remedy = f"give another --step ({format_list(steps)}), or run `wam train` again, which goes on from the last whole one"
        raise UserError(f"{error}\n{run} has other checkpoints: {remedy}") from None


def check_export(run_dir: str, checkpoint: Checkpoint | None, out: str) -> None:
    """Raises before training what `export_model` would raise after it, if `out` is taken. `checkpoint` is the run's last."""
    check_target(out, checkpoint.manifest.run.found_in(run_dir).id if checkpoint else "", run_dir)


def find_weights(url: str, step: int | None = None) -> Weights:
    """Those of a run, of one of its checkpoints, or of a model folder."""
    if storage.exists(storage.join(url, CONFIG)):
        config = (model := read_model(url)).config
        if step not in (None, config.origin.step):
            raise UserError(f"{url} is a model folder, and only a run has other steps")
        return Weights(config.spec, config.origin, model.tensors(), config.precision, [])
    checkpoint = find_checkpoint(url, step)
    run, step = checkpoint.manifest.run, checkpoint.manifest.progress.step
    metrics = [line for line in read_metrics(checkpoint.run_dir) if line["step"] <= step]
    precision: Precision = "fp32" if run.settings.get("train", {}).get("precision") == "fp32" else "bf16"
    return Weights(run.spec, _origin(checkpoint, metrics), checkpoint.model_weights(), precision, metrics)


def _origin(checkpoint: Checkpoint, metrics: list[dict[str, Any]]) -> Origin:
    run, step = checkpoint.manifest.run, checkpoint.manifest.progress.step
    recipe = {f"{part}.{key}": run.settings.get(part, {}).get(key) for part, keys in RECIPE.items() for key in keys}
    last = metrics[-1] if metrics and metrics[-1]["step"] == step else {}
    return Origin(
        kind="run",
        id=run.found_in(checkpoint.run_dir).id,
        step=step,
        base_model=_base_model(run.settings.get("model", {}).get("init"), run.spec.inputs.encoders.name),
        data=run.data_summary,
        recipe={"train.steps": run.steps}
        | {key: value for key, value in recipe.items() if value not in (None, [], {})},
        metrics={name: last[name] for name in VALIDATION if last.get(name) is not None},
    )


def _base_model(init: str | None, encoders: str) -> str | None:
    # `lab/model` may be a relative path, so no name but Wan's own is taken for a Hub name.
    if init and re.fullmatch(r"Wan-AI/[\w.-]+", init):
        return init
    return WAN if init and encoders == WAN else None
