"""What a model records about where its weights came from."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

from wamkit.checkpoints.adapter import TeacherIdentity
from wamkit.checkpoints.formats.wan import base_model_name
from wamkit.checkpoints.metrics import read_metrics
from wamkit.checkpoints.store import Checkpoint, Run
from wamkit.configs.base import StoredRecord

# Only these settings are published, since others hold paths and bucket names.
_RECIPE_KEYS = {
    "run": ["seed"],
    "model": ["lora_rank", "lora_alpha", "freeze_video"],
    "train": [
        "global_batch",
        "action_draws",
        "precision",
        "lr",
        "video_lr",
        "action_lr",
        "beta1",
        "beta2",
        "weight_decay",
        "warmup_share",
        "final_lr_share",
        "clip",
    ],
    "data": [
        "held_out",
        "video_only",
        "task_block",
        "demos_per_task",
        "validation_share",
        "split_seed",
        "weights",
        "video_share",
        "exclude_episodes",
        "success_column",
        "trim_idle",
        "zero_pad_actions",
    ],
}
_VALIDATION_METRICS = ("validation_loss", "action_mse", "mean_action_mse")


class Origin(StoredRecord):
    """Where the weights came from. It is published, so it holds no path or bucket name."""

    OPTIONAL = ("robot", "teacher")

    kind: Literal["run", "import"]
    id: str  # of the run, or of the imported file
    step: int | None = None
    base_model: str | None = None  # on the Hub
    data: str | None = None
    recipe: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    metrics: dict[str, float] = {}  # noqa: RUF012
    robot: str | None = None  # if the weights are those of one robot, out of a model of several
    teacher: TeacherIdentity | None = None  # of a distilled model

    def fingerprint(self, precision: str, tensors: Mapping[str, Tensor]) -> str:
        """Returns a hash of these `tensors` in that `precision`, from their stored checksums, so that none is read."""
        # Other weights must get another hash, even at the same step of a run that was rolled back.
        content = [self.id, self.step, precision, getattr(tensors, "checksums", None)]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def origin_of(checkpoint: Checkpoint) -> Origin:
    """Returns the origin of a model that is made from `checkpoint`."""
    run = checkpoint.manifest.run
    step = checkpoint.manifest.progress.step
    last_line = {line["step"]: line for line in read_metrics(checkpoint.run_dir)}.get(step, {})
    return Origin(
        kind="run",
        id=run.found_in(checkpoint.run_dir).id,
        step=step,
        base_model=base_model_name(run.settings.get("model", {}).get("init"), run.spec.inputs.encoders.name),
        data=run.data_summary,
        recipe=_recipe(run),
        metrics={name: value for name, value in last_line.items() if _is_validation(name) and value is not None},
        teacher=run.teacher.identity if run.teacher else None,
    )


def _recipe(run: Run) -> dict[str, Any]:
    recipe: dict[str, Any] = {"train.steps": run.steps}
    for section, names in _RECIPE_KEYS.items():
        for name in names:
            value = run.settings.get(section, {}).get(name)
            if value not in (None, [], {}) and value is not False:
                recipe[f"{section}.{name}"] = value
    if "data.demos_per_task" in recipe and "run.seed" in recipe:  # A distillation must draw the same few demos.
        recipe.setdefault("data.split_seed", recipe["run.seed"])
    train = run.settings.get("train", {})
    if train.get("schedule", "cosine") != "cosine":
        recipe["train.schedule"] = train["schedule"]
    if run.teacher and train["objective_args"]:  # Those of another objective may be paths.
        recipe["train.objective_args"] = train["objective_args"]
    if train.get("schedule") == "wsd":
        recipe["train.decay_share"] = train["decay_share"]
    return recipe


def _is_validation(metric: str) -> bool:
    """With several robots, each has its own, such as `action_mse/NAME`."""
    return metric.partition("/")[0] in _VALIDATION_METRICS
