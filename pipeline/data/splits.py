"""Gives each episode its role in a run. Splits are filters on the index, so one `prepare` serves every experiment."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from itertools import chain

import numpy as np

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.pipeline.data.paper_protocol import released_draw

log = logging.getLogger(__name__)


class Role(IntEnum):
    """What a run does with an episode."""

    UNUSED = 0
    DEMO = 1  # trained on with its actions
    VIDEO = 2  # trained on without actions
    VALIDATION = 3


def assign_roles(
    indexes: Sequence[SourceIndex], settings: DataSettings, seed: int, format_1: bool = False
) -> list[np.ndarray]:
    """Splits the episodes as the `data` settings say. Inside this module, episodes are numbered through all sources.

    Args:
        indexes: The index of each source.
        settings: The `data` settings.
        seed: Draws the few-shot demos and the validation episodes.
        format_1: Whether to split as runs of format 1 did. They gave no validation episode from tasks that have only
            one, and they did not prefer episodes without a duplicate.

    Returns:
        For each source, the `Role` of each of its episodes.

    Raises:
        UserError: The settings name a source or a task that the shards lack.
    """
    tasks = [index.tasks(settings.task_block) for index in indexes]
    _check_names(settings, {index.source.name for index in indexes}, {task for names in tasks for task in names})
    roles, demos = _initial_roles(indexes, tasks, settings)

    shuffle_keys: list[float] = []
    for index, names in zip(indexes, tasks, strict=True):
        # The seed includes the source's name, so that its draw depends neither on its URL nor on the other sources.
        generator = np.random.default_rng([seed, zlib.crc32(index.source.name.encode())])
        shuffle_keys += generator.random(len(names)).tolist()
    # Few-shot demos come from the start of each task's shuffled list, and validation episodes from its end.
    paper_demos = _paper_demos(indexes, tasks, settings, seed)
    for episodes in demos.values():
        episodes.sort(key=lambda episode: (episode not in paper_demos, shuffle_keys[episode]))

    groups = list(demos.values())
    if not format_1 and not settings.task_block:
        # Episodes whose instruction no other shares give validation episodes together, as one task would.
        singles = sorted((group[0] for group in groups if len(group) == 1), key=shuffle_keys.__getitem__)
        groups = [group for group in groups if len(group) > 1] + [singles]
    duplicates = set() if format_1 or settings.protocol == "paper" else _duplicates(indexes)
    roles[_validation_episodes(groups, shuffle_keys, duplicates, settings.validation_share)] = Role.VALIDATION
    if settings.demos_per_task:
        roles[_surplus_demos(demos, roles, settings.demos_per_task)] = Role.UNUSED
    return np.split(roles, np.cumsum([len(names) for names in tasks])[:-1])


def _initial_roles(
    indexes: Sequence[SourceIndex], tasks: list[list[str]], settings: DataSettings
) -> tuple[np.ndarray, dict[str, list[int]]]:
    """Returns each episode's role before anything is drawn, and the demos of each task."""
    held_out = set(settings.held_out)
    video_only = set(settings.video_only)
    roles: list[Role] = []
    demos: dict[str, list[int]] = defaultdict(list)
    for index, names in zip(indexes, tasks, strict=True):
        source = index.source
        for task in names:
            if source.name in held_out or task in held_out:
                roles.append(Role.UNUSED)
            elif source.name in video_only or task in video_only or not source.action_dim:
                roles.append(Role.VIDEO)
            else:
                # One name is one task in any source, but blocks of the same number have nothing in common.
                demos[f"{task} of {source.name}" if settings.task_block else task].append(len(roles))
                roles.append(Role.DEMO)
    return np.array(roles, np.uint8), demos


def _paper_demos(indexes: Sequence[SourceIndex], tasks: list[list[str]], settings: DataSettings, seed: int) -> set[int]:
    """Returns the few-shot demos that Simple-WAM's code would draw, if `data.protocol=paper` asks for them."""
    count = settings.demos_per_task
    if settings.protocol != "paper" or not count:
        return set()
    drawn: set[int] = set()
    first_episode = 0
    for index, names in zip(indexes, tasks, strict=True):
        if index.source.action_dim:
            by_task: dict[str, list[int]] = defaultdict(list)
            for row in np.argsort(index.episodes["number"], kind="stable").tolist():
                by_task[names[row]].append(first_episode + row)
            for task, episodes in by_task.items():
                places = released_draw(seed, index.source.name, task, bool(settings.task_block), len(episodes), count)
                drawn |= {episodes[place] for place in places}
        first_episode += len(names)
    return drawn


def _check_names(settings: DataSettings, sources: set[str], tasks: set[str]) -> None:
    for key, known, what in (
        ("held_out", sources | tasks, "source or task"),
        ("video_only", sources | tasks, "source or task"),
        ("weights", sources, "source"),
    ):
        for name in getattr(settings, key):
            if name not in known:
                raise UserError(f"data.{key}: the shards have no {what} named {name!r}; {suggest(name, sorted(known))}")
    if both := set(settings.held_out) & set(settings.video_only):
        raise UserError(f"{format_list(sorted(both))} cannot be in both data.held_out and data.video_only")


def _duplicates(indexes: Sequence[SourceIndex]) -> set[int]:
    """Returns the episodes whose actions have exactly another's statistics. They cannot test a model.

    `prepare` finds repeats by a looser test. Using that one here would change the splits of runs that have begun.
    """
    alike: dict[bytes, list[int]] = defaultdict(list)
    for episode, moments in enumerate(chain.from_iterable(index.episodes["action"] for index in indexes)):
        alike[moments.tobytes()].append(episode)
    return set(chain.from_iterable(episodes for episodes in alike.values() if len(episodes) > 1))


def _validation_episodes(
    tasks: list[list[int]], shuffle_keys: list[float], duplicates: set[int], share: float
) -> list[int]:
    """Returns `share` of the episodes. Each task gives in proportion to its size, and keeps at least one episode."""
    if not share:
        return []
    candidates = []
    for episodes in tasks:
        for place, episode in enumerate(reversed(episodes[1:])):
            share_of_task = (place + 0.5) / len(episodes)
            candidates.append((episode in duplicates, share_of_task, shuffle_keys[episode], episode))
    count = max(1, round(share * sum(map(len, tasks))))
    return [episode for *_, episode in sorted(candidates)[:count]]


def _surplus_demos(demos: dict[str, list[int]], roles: np.ndarray, count: int) -> list[int]:
    """Returns each task's demos after its first `count`. So by default, the 5-shot demos are among the 10-shot ones."""
    surplus = []
    short_tasks = []
    for task, episodes in demos.items():
        remaining = [episode for episode in episodes if roles[episode] == Role.DEMO]
        surplus += remaining[count:]
        if len(remaining) < count:
            short_tasks.append(f"{task!r} has {len(remaining)}")
    if short_tasks:
        log.warning("data.demos_per_task=%d, but %s", count, format_list(short_tasks, 3))
    return surplus
