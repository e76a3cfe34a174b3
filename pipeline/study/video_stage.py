"""A study's video stage: one run on video alone, from whose model all of the study's other runs start."""

import logging
from typing import Any

from wamkit.configs.errors import UserError
from wamkit.configs.keys import dotted
from wamkit.configs.model import SIZES
from wamkit.configs.settings import Settings
from wamkit.configs.study import Study

log = logging.getLogger(__name__)

VIDEO_STAGE = "video-stage"  # the run's folder, relative to the study's
VIDEO_MODEL = f"{VIDEO_STAGE}/model"
_SET_BY_STUDY = ("run.dir", "run.seed", "model.paradigm", "data.video_only")
# A run without actions refuses these or has no use for them, yet a study may give them to all of its other runs.
_NEED_ACTIONS = (
    "data.demos_per_task",
    "data.video_share",
    "data.statistics",
    "data.relative_actions",
    "model.freeze_video",
    "model.future",
    "model.video_steps",
    "model.max_delay",
    "train.action_lr",
    "train.action_draws",
)
_ONLY_FOR_ACTIONS = ("model.action_width", "model.action_ffn", "data.normalization", "data.zero_pad_actions")
_VIDEO_SIZES = tuple(f"model.{name}" for name in SIZES if not name.startswith("action"))


def stage_settings(study: Study, run_dir: str, shards: str) -> dict[str, Any]:
    """Returns the settings that `study` itself gives its video stage, on top of all others."""
    defaults = dotted(Settings().model_dump(mode="json"))
    # `simple` brings τ-mixing, which teaches the future from the instruction and the current frame alone.
    own = {"run.dir": run_dir, "run.seed": study.seeds[0], "model.paradigm": "simple", "data.video_only": ["all"]}
    return {key: defaults[key] for key in _NEED_ACTIONS} | own | {"data.shards": shards}


def check_stage(study: Study, overridden: dict[str, Any]) -> None:
    """Raises a UserError if a setting of the video stage, or of a split that starts from it, is out of place.

    `overridden` holds the settings from the command line, which apply to the stage too.
    """
    for key in dotted(study.video_stage or {}):
        if key in _SET_BY_STUDY:
            raise UserError(f"a study sets {key} for its video stage; leave it out")
        if key.startswith("data.") and key in overridden:
            raise UserError(f"{key} decides what the video stage sees; change it in the study file")
        if key in _NEED_ACTIONS or key.startswith(_ONLY_FOR_ACTIONS):
            raise UserError(f"the video stage has no actions, so {key} has no effect there; leave it out")
        if key.startswith(("prepare.", "data.shards")) or key in _VIDEO_SIZES:
            raise UserError(f"the video stage and the runs must share {key}; move it from video_stage to `settings`")
    for name, split in study.splits.items():
        for key in dotted(split):
            if key == "model.init" or key in _VIDEO_SIZES:
                raise UserError(f"every split starts from the video stage; move {key} from splits.{name} to `settings`")


def warn_of_seen_video(stage: Settings, splits: dict[str, Settings]) -> None:
    """Warns of each of the `splits` that leaves out demos whose video the `stage` may train on."""
    for name, split in splits.items():
        if seen := [held_out for held_out in split.data.held_out if held_out not in stage.data.held_out]:
            log.warning(
                "The split %s holds out %s, but the video stage does not. To keep that video from the split's models, "
                "give video_stage the same data.held_out.",
                name,
                ", ".join(seen),
            )
        if split.data.demos_per_task:
            log.warning("The split %s keeps few demos, but its models start from the video of all of them.", name)
        for key in ("exclude_episodes", "success_column"):
            if (value := getattr(split.data, key)) and value != getattr(stage.data, key):
                log.warning("The split %s leaves out demos by data.%s, but the video stage may see them.", name, key)
        if split.data.validation_share and _validation_draw(split) != _validation_draw(stage):
            log.warning(
                "The video stage trains on episodes that the split %s validates on, which flatters its validation "
                "figures. Give one data.split_seed and data.validation_share in `settings`.",
                name,
            )


def _validation_draw(settings: Settings) -> tuple[float, int]:
    data = settings.data
    return data.validation_share, settings.run.seed if data.split_seed is None else data.split_seed
