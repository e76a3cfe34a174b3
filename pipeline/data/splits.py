"""Gives each episode its role in a run. Splits are filters on the index, so one `prepare` serves every experiment."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from itertools import chain

import numpy as np

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import format_list
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.pipeline.data.paper_protocol import released_draw

log = logging.getLogger(__name__)


class Role(IntEnum):
    """What a run does with an episode."""

    UNUSED = 0
    DEMO = 1  # trained on with its actions
    VIDEO = 2  # trained on without actions
    VALIDATION = 3


NO_ROLE = 255  # An episode that a filter leaves out has no role, so that not even `data.statistics=all` counts it.

Tasks = dict[str, list[int]]  # the episodes of each task


def assign_roles(
    indexes: Sequence[SourceIndex],
    settings: DataSettings,
    seed: int,
    format_1: bool = False,
    video_alone: bool = False,
    excluded: Sequence[np.ndarray] = (),
    validation: Sequence[np.ndarray] = (),
) -> list[np.ndarray]:
    """Splits one robot's episodes as the `data` settings say. In this module, they are numbered through its sources.

    Args:
        indexes: The index of each of the robot's sources.
        settings: The `data` settings, which name only sources and tasks.
        seed: Draws the few-shot demos and the validation episodes.
        format_1: Whether to split as runs of format 1 did. They gave no validation episode from tasks that have only
            one, and they did not prefer episodes without a duplicate.
        video_alone: Whether the run has no actions, so that its video is split as demos are.
        excluded: For each source, a mask of the episodes that filters leave out.
        validation: For each source, a mask of the validation episodes, if they are not to be drawn here.

    Returns:
        For each source, the `Role` of each of its episodes, or `NO_ROLE`.
    """
    tasks = [index.tasks(settings.task_block) for index in indexes]
    roles, demos = _initial_roles(indexes, tasks, settings, video_alone)

    shuffle_keys: list[float] = []
    for index, names in zip(indexes, tasks, strict=True):
        # The seed includes the source's name, so that its draw depends neither on its URL nor on the other sources.
        generator = np.random.default_rng([seed, zlib.crc32(index.source.name.encode())])
        shuffle_keys += generator.random(len(names)).tolist()
    # Few-shot demos come from the start of each task's shuffled list, and validation episodes from its end.
    paper_demos = _paper_demos(indexes, tasks, settings, seed)
    for episodes in demos.values():
        episodes.sort(key=lambda episode: (episode not in paper_demos, shuffle_keys[episode]))
    duplicates = set() if format_1 or settings.protocol == "paper" else _duplicates(indexes)

    def draw_validation(groups: list[list[int]]) -> list[int]:
        if not format_1 and not settings.task_block:
            # Episodes whose instruction no other shares give validation episodes together, as one task would.
            singles = sorted((group[0] for group in groups if len(group) == 1), key=shuffle_keys.__getitem__)
            groups = [group for group in groups if len(group) > 1] + [singles]
        return _validation_episodes(groups, shuffle_keys, duplicates, settings.validation_share)

    if validation:
        roles[np.concatenate(validation) & (roles == Role.DEMO)] = Role.VALIDATION
    else:
        roles[draw_validation(list(demos.values()))] = Role.VALIDATION
    # Filters come after the draw, so that leaving out one more episode moves no other into or out of validation.
    if excluded:
        roles[np.concatenate(excluded)] = NO_ROLE
        if Role.VALIDATION not in roles or Role.DEMO not in roles:
            roles[roles == Role.VALIDATION] = Role.DEMO
            kept = [[episode for episode in episodes if roles[episode] == Role.DEMO] for episodes in demos.values()]
            roles[draw_validation(kept)] = Role.VALIDATION
    if settings.demos_per_task:
        roles[_surplus_demos(demos, roles, settings.demos_per_task)] = Role.UNUSED
    if video_alone:
        roles[roles == Role.DEMO] = Role.VIDEO
    return np.split(roles, np.cumsum([len(names) for names in tasks])[:-1])


def _initial_roles(
    indexes: Sequence[SourceIndex], tasks: list[list[str]], settings: DataSettings, video_alone: bool
) -> tuple[np.ndarray, Tasks]:
    """Returns each episode's role before anything is drawn, and the demos of each task."""
    held_out = set(settings.held_out)
    video_only = set(settings.video_only)
    roles: list[Role] = []
    demos: Tasks = defaultdict(list)
    for index, names in zip(indexes, tasks, strict=True):
        source = index.source
        for task in names:
            if source.name in held_out or task in held_out:
                roles.append(Role.UNUSED)
            elif not video_alone and (source.name in video_only or task in video_only or not source.action_dim):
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


def _duplicates(indexes: Sequence[SourceIndex]) -> set[int]:
    """Returns the episodes whose actions have exactly another's statistics. They cannot test a model.

    `prepare` finds repeats by a looser test. Using that one here would change the splits of runs that have begun.
    """
    alike: dict[bytes, list[int]] = defaultdict(list)
    first_episode = 0
    for index in indexes:
        if index.source.action_dim:
            for episode, moments in enumerate(index.episodes["action"], first_episode):
                alike[moments.tobytes()].append(episode)
        first_episode += len(index.episodes)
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


def _surplus_demos(demos: Tasks, roles: np.ndarray, count: int) -> list[int]:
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
