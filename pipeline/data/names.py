"""Gives the names in the `data` settings their meaning, and refuses settings that do not suit a run's robots."""

import logging
from collections.abc import Sequence

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.pipeline.data.robots import RobotShards

log = logging.getLogger(__name__)

ROBOT_PREFIX = "robot:"  # A robot is often named after one of its sources, and the bare name then means the source.


def name_meanings(robots: Sequence[RobotShards]) -> dict[str, list[str]]:
    """Returns the names of the sources that each name of a robot or a source stands for."""
    meanings: dict[str, list[str]] = {}
    for robot in robots:
        if robot.recorded:
            meanings.setdefault(ROBOT_PREFIX + robot.name, []).extend(robot.recorded.values())
    meanings |= {name.removeprefix(ROBOT_PREFIX): sources for name, sources in meanings.items()}
    return meanings | {index.source.name: [index.source.name] for robot in robots for index in robot.indexes}


def name_sources(settings: DataSettings, robots: Sequence[RobotShards], meanings: dict[str, list[str]]) -> DataSettings:
    """Returns `settings` with sources in place of each robot in `held_out`, `video_only` and `weights`.

    Raises:
        UserError: One of those settings has a name that the shards lack.
    """
    indexes = [index for robot in robots for index in robot.indexes]
    tasks = _task_names(indexes, settings) if settings.held_out or settings.video_only else set()
    if both := set(settings.held_out) & set(settings.video_only):
        raise UserError(f"{format_list(sorted(both))} cannot be in both data.held_out and data.video_only")

    def resolve(key: str, name: str) -> list[str]:
        known_tasks = set() if key == "weights" else tasks
        if name not in meanings and name not in known_tasks:
            if (key, name) == ("video_only", "all"):
                return []  # `is_video_alone` reads this one.
            what = "robot or source" if key == "weights" else "robot, source or task"
            known = sorted({other for other in meanings if not other.startswith(ROBOT_PREFIX)} | known_tasks)
            raise UserError(f"data.{key}: the shards have no {what} named {name!r}; {suggest(name, known)}")
        if len(robots) > 1 and meanings.get(ROBOT_PREFIX + name, meanings.get(name)) != meanings.get(name):
            log.warning("In data.%s, %s is the source alone. For its whole robot, write robot:%s.", key, name, name)
        return meanings.get(name, []) + [name] * (name in known_tasks)

    weights: dict[str, float] = {}
    for name, weight in settings.weights.items():
        for source in resolve("weights", name):
            weights[source] = weights.get(source, 1) * weight
    lists = {
        key: tuple(meant for name in getattr(settings, key) for meant in resolve(key, name))
        for key in ("held_out", "video_only")
    }
    return settings.model_copy(update={**lists, "weights": weights})


def is_video_alone(settings: DataSettings, robots: Sequence[RobotShards]) -> bool:
    """Returns whether a run is meant to have no actions: the shards have none, or `data.video_only` is `all`."""
    indexes = [index for robot in robots for index in robot.indexes]
    if not any(index.source.action_dim for index in indexes):
        return True
    if "all" not in settings.video_only:
        return False
    # A source or a task may have this very name.
    return "all" not in {index.source.name for index in indexes} | _task_names(indexes, settings)


def check_settings(settings: DataSettings, robots: Sequence[RobotShards]) -> None:
    """Refuses the settings that do not suit the `robots` of the model, of which video alone has none."""
    if not robots:
        for key in ("demos_per_task", "video_share", "statistics", "relative_actions"):
            if getattr(settings, key) not in (None, (), "training", "all"):
                raise UserError(f"data.{key} has no effect on a run without actions; leave it out of your settings")
    elif len(robots) > 1 and settings.zero_pad_actions:
        raise UserError(
            "data.zero_pad_actions names positions, which mean something else on each of "
            f"{format_list([robot.name for robot in robots])}; set it to []"
        )
    elif wrong := [place for place in settings.zero_pad_actions if place >= robots[0].manifest.inputs.action_dim]:
        size = robots[0].manifest.inputs.action_dim
        raise UserError(f"data.zero_pad_actions has {wrong[0]}, but actions have {size} values, from 0")


def _task_names(indexes: Sequence[SourceIndex], settings: DataSettings) -> set[str]:
    return {task for index in indexes for task in index.tasks(settings.task_block)}
