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
    UNUSED = 0
    DEMO = 1
    VIDEO = 2
    VALIDATION = 3


def assign_roles(
    indexes: Sequence[SourceIndex], settings: DataSettings, seed: int, format_1: bool = False
) -> list[np.ndarray]:
    """For each source, the role of each of its episodes.

    Episodes whose instruction no other shares give validation episodes as one task would, and an episode that has a
    twin is the last to be held out. Runs of `format_1` did neither.
    """
    tasks = [index.tasks(settings.task_block) for index in indexes]
    _check_names(settings, {index.source.name for index in indexes}, {task for names in tasks for task in names})
    held_out, video_only = set(settings.held_out), set(settings.video_only)
    roles: list[Role] = []
    luck: list[float] = []
    demos: dict[str, list[int]] = defaultdict(list)
    for index, names in zip(indexes, tasks, strict=True):
        source = index.source
        # Seeded by name, so that a source's draw depends neither on its URL nor on the other sources.
        luck += np.random.default_rng([seed, zlib.crc32(source.name.encode())]).random(len(names)).tolist()
        for task in names:
            if source.name in held_out or task in held_out:
                roles.append(Role.UNUSED)
            elif source.name in video_only or task in video_only or not source.action_dim:
                roles.append(Role.VIDEO)
            else:
                # One name is one task in any source, but blocks of the same number have nothing in common.
                demos[f"{task} of {source.name}" if settings.task_block else task].append(len(roles))
                roles.append(Role.DEMO)
    drawn = _paper_demos(indexes, tasks, settings, seed)
    for episodes in demos.values():
        episodes.sort(key=lambda episode: (episode not in drawn, luck[episode]))
    groups = list(demos.values())
    if not format_1 and not settings.task_block:
        singles = sorted((group[0] for group in groups if len(group) == 1), key=luck.__getitem__)
        groups = [group for group in groups if len(group) > 1] + [singles]

    result = np.array(roles, np.uint8)
    twins = set() if format_1 or settings.protocol == "paper" else _twins(indexes)
    result[_validation(groups, luck, twins, settings.validation_share)] = Role.VALIDATION
    if settings.demos_per_task:
        result[_spare(demos, result, settings.demos_per_task)] = Role.UNUSED
    return np.split(result, np.cumsum([len(names) for names in tasks])[:-1])


def _paper_demos(indexes: Sequence[SourceIndex], tasks: list[list[str]], settings: DataSettings, seed: int) -> set[int]:
    """The few-shot demos of `data.protocol=paper`, counted through all sources. They lead their tasks' draws."""
    if settings.protocol != "paper" or not (count := settings.demos_per_task):
        return set()
    drawn, start = set(), 0
    for index, names in zip(indexes, tasks, strict=True):
        members: dict[str, list[int]] = defaultdict(list)
        for row in np.argsort(index.episodes["number"], kind="stable").tolist():
            members[names[row]].append(start + row)
        for task, episodes in members.items() if index.source.action_dim else ():
            places = released_draw(seed, index.source.name, task, bool(settings.task_block), len(episodes), count)
            drawn |= {episodes[place] for place in places}
        start += len(names)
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


def _twins(indexes: Sequence[SourceIndex]) -> set[int]:
    """Episodes, counted through all sources, whose actions are those of another. They cannot test a model."""
    alike: dict[bytes, list[int]] = defaultdict(list)
    for number, moments in enumerate(chain.from_iterable(index.episodes["action"] for index in indexes)):
        alike[moments.tobytes()].append(number)
    return {number for numbers in alike.values() if len(numbers) > 1 for number in numbers}


def _validation(tasks: list[list[int]], luck: list[float], twins: set[int], share: float) -> list[int]:
    """Each task gives in proportion to its size, from the end of its draw, and keeps at least one episode."""
    offers = sorted(
        (episode in twins, (rank + 0.5) / len(episodes), luck[episode], episode)
        for episodes in tasks
        for rank, episode in enumerate(episodes[:0:-1])
    )
    count = max(1, round(share * sum(map(len, tasks)))) if share else 0
    return [episode for *_, episode in offers[:count]]


def _spare(demos: dict[str, list[int]], roles: np.ndarray, count: int) -> list[int]:
    """All but the start of each task's draw, so that by default the 5-shot demos are among the 10-shot ones."""
    left = {task: [episode for episode in episodes if roles[episode] == Role.DEMO] for task, episodes in demos.items()}
    if short := [f"{task!r} has {len(episodes)}" for task, episodes in left.items() if len(episodes) < count]:
        log.warning("data.demos_per_task=%d, but %s", count, format_list(short, 3))
    return [episode for episodes in left.values() for episode in episodes[count:]]
