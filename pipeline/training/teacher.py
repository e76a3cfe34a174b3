"""The teacher of a distillation: which models can be one, the settings that it decides, and its copy in the run."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from wamkit.checkpoints.adapter import FrozenBase, StoredTeacher, TeacherIdentity, write_base
from wamkit.checkpoints.folder import DTYPES, ModelFolder, read_model
from wamkit.checkpoints.store import Run
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.settings import Settings
from wamkit.configs.spec import SHARED_INPUTS, Inputs, ModelSpec
from wamkit.configs.system.hub import hub_name
from wamkit.data_prep.sources.base import match_camera, same_rate
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.given_statistics import MEASURE_INSTEAD
from wamkit.pipeline.model.consistency import ConsistencyLoss
from wamkit.pipeline.model.factory import model_to_train
from wamkit.pipeline.model.weights import stored_shapes, weight_table
from wamkit.pipeline.training.extensions import load_objective

log = logging.getLogger(__name__)

TEACHER = "teacher"  # names the teacher's files, and its tensors when an engine is loaded
# The student learns each noise level from the average's result at the one below, and the average lags 1 / (1 − decay)
# steps behind. So a run must last several such lags for each of the ten levels.
MIN_LAGS = 50
# The `data` settings, among those that a model records, which decide the windows that it saw.
INHERITED_KEYS = (
    "task_block",
    "demos_per_task",
    "validation_share",
    "weights",
    "exclude_episodes",
    "success_column",
    "trim_idle",
    "zero_pad_actions",
)


def open_teacher(name: str) -> ModelFolder:
    """Opens the model, run or checkpoint `name`, and raises a UserError if it cannot be distilled."""
    teacher = read_model(name)
    architecture = teacher.spec.architecture
    if not teacher.spec.inputs.action_dim:
        raise UserError(f"{name} was trained on video alone, so it has no actions to distil")
    if architecture.action_steps == 1:
        raise UserError(f"{name} takes one action step already; distil a model that takes several, such as its teacher")
    if architecture.row.video_steps > 1:
        raise UserError(
            f"{name} takes {architecture.row.video_steps} video passes for each chunk, and a distilled model takes "
            "one; first fine-tune it with model.paradigm=simple"
        )
    if architecture.future != "noise":
        raise UserError(f"{name} has model.future={architecture.future}, an ablation that cannot be distilled")
    return teacher


def required_settings(name: str, teacher: ModelSpec) -> dict[str, Any]:
    """Returns, by dotted key, the settings that a student of the `teacher` at `name` must have."""
    architecture = dict(teacher.architecture) | {"action_steps": 1, "p": 1.0, "video_weight": None}
    scalings = {f"{robot.name}:": robot.scaling for robot in teacher.robots} or {"": teacher.scaling}
    relative = [
        f"{robot}{position}"
        for robot, scaling in scalings.items()
        if scaling.relative
        for position in scaling.relative.action_values
    ]
    return {
        **{f"model.{key}": value for key, value in architecture.items()},
        "model.init": name,
        "model.freeze_video": True,
        "train.objective": "distill",
        "data.statistics": name,
        "data.normalization": teacher.of_robot(0).scaling.mode,
        "data.relative_actions": tuple(relative),
        "data.video_share": 0.0,
    }


def inherited_settings(teacher: ModelFolder, settings: Settings) -> dict[str, Any]:
    """Returns what to add to `settings`, to keep from a student the demos which were kept from its `teacher`.

    Raises:
        UserError: The teacher does not record which few demos it saw, and `settings` do not say.
    """
    recipe = teacher.config.origin.recipe
    chosen = settings.chosen_keys
    if "data.demos_per_task" in recipe and "data.split_seed" not in {*recipe, *chosen}:
        raise UserError(
            f"{teacher.url} does not record which demos it saw; give the data.split_seed of its training, "
            f"or data.split_seed={recipe.get('run.seed', 0)} if that had none"
        )
    values = {f"data.{key}": recipe[f"data.{key}"] for key in INHERITED_KEYS if f"data.{key}" in recipe}
    if "run.seed" in recipe:
        values["data.split_seed"] = recipe.get("data.split_seed", recipe["run.seed"])
    if teacher.spec.of_robot(0).scaling.as_released:
        values["data.protocol"] = "paper"
    values = {key: value for key, value in values.items() if key not in chosen}

    held_out = settings.data.held_out if "data.held_out" in chosen else recipe.get("data.held_out", ())
    if "data.video_only" not in chosen:  # The video expert is frozen, so those tasks are held out instead.
        values["data.video_only"] = ()
        held_out = (*held_out, *recipe.get("data.video_only", ()))
    return values | ({"data.held_out": tuple(dict.fromkeys(held_out))} if held_out else {})


def student_spec(settings: Settings, dataset: TrainingData) -> ModelSpec:
    """Returns the spec of a new distillation, which is its teacher's with one action step.

    Raises:
        UserError: `model.init` cannot be distilled, or the settings or the shards do not suit it.
    """
    name = str(settings.model.init)
    teacher = open_teacher(name).spec
    for key, value in required_settings(name, teacher).items():
        if settings.value_of(key) != value:
            raise UserError(f"distilling {name} needs {key}={value}; `wam distill` sets that by itself")
    _require_same_robots(name, teacher, dataset.spec(teacher.architecture, measure=False))
    try:
        dataset.scaling()
    except UserError as error:
        raise UserError(str(error).replace(MEASURE_INSTEAD, "distil on the data that it was trained on")) from None
    return teacher.model_copy(update={"architecture": settings.model.architecture})


def _require_same_robots(name: str, teacher: ModelSpec, data: ModelSpec) -> None:
    known = [robot.name for robot in teacher.robots]
    found = [robot.name for robot in data.robots]
    if known != found:
        raise UserError(
            f"{name} is a model of {format_list(known) or 'one robot'}, and the shards are of "
            f"{format_list(found) or 'one robot'}; give the shards that it was trained on, in that order, "
            "or distil one robot's model, which `wam export --robot NAME` makes"
        )
    for index in range(max(1, len(known))):
        if difference := _difference(teacher.of_robot(index).inputs, data.of_robot(index).inputs):
            raise UserError(f"the shards differ from {name} in {difference}; give shards that were prepared as its own")


def _difference(teacher: Inputs, shards: Inputs) -> str | None:
    """Names the first input that the teacher would not understand. An imported one may spell cameras otherwise."""
    for key in (*SHARED_INPUTS, "action_dim", "state_dim"):
        if getattr(shards, key) != getattr(teacher, key):
            return f"{key} ({getattr(shards, key)}, not {getattr(teacher, key)})"
    cameras = [tile.camera for tile in shards.tiles]
    tiles = {tile.model_copy(update={"camera": match_camera(tile.camera, cameras)}) for tile in teacher.tiles}
    if tiles != set(shards.tiles):
        return "their cameras, or those cameras' sizes or places"
    if not same_rate(shards.fps, teacher.fps):
        return f"their frame rate ({shards.fps:g}, not {teacher.fps:g})"
    return None if teacher.encoders.matches(shards.encoders) else "their encoders"


def store_teacher(run_dir: str, run: Run, settings: Settings, read: Callable[[str], Tensor]) -> StoredTeacher:
    """Copies into `run_dir` the teacher's weights that the student will change, so that a resume needs no other folder.

    Args:
        run_dir: The run's folder.
        run: The new run.
        settings: Its settings.
        read: Returns the teacher's weight of a stored name.
    """
    _warn_if_short(run, settings)
    name = str(settings.model.init)
    config = read_model(run.init_checkpoint or name).config
    on_hub = hub_name(name)
    identity = TeacherIdentity(
        hub_name=on_hub.repo if on_hub else None,
        model_id=config.identity(None, clip=False)["model_id"],
        weights_hash=config.weights_hash,
        action_steps=config.spec.architecture.action_steps,
    )
    trained = [weight for weight in weight_table(model_to_train(run.spec, settings)) if not weight.frozen]
    files, digest = write_base(run_dir, read, stored_shapes(trained), DTYPES[settings.train.weights], TEACHER)
    return StoredTeacher(identity=identity, weights=FrozenBase(base_files=files, base_hash=digest, scale=0, factors={}))


def _warn_if_short(run: Run, settings: Settings) -> None:
    loss = load_objective(settings)
    assert isinstance(loss, ConsistencyLoss)
    needed = round(MIN_LAGS / (1 - loss.decay))
    if run.steps < needed:
        log.warning(
            f"{run.steps:,} steps are few for a moving average with a decay of {loss.decay:g}, so the model may still "
            f"give the mean of several right answers. Give train.steps={needed} or more, or a lower `decay` in "
            "train.objective_args."
        )
