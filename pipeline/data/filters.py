"""Leaves out episodes by number or for failing, and the idle windows at each end of a demo."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.pipeline.data.sets import preload


class Filtered(NamedTuple):
    """What the filters leave of each source."""

    excluded: list[np.ndarray]  # a mask of the episodes that are left out
    spans: list[np.ndarray]  # for each episode [episodes, 2], its first window that is kept and the one after its last
    notes: list[str]  # what was left out, for the run's summary


def filter_episodes(indexes: Sequence[SourceIndex], settings: DataSettings) -> Filtered:
    """Applies `data.exclude_episodes`, `data.success_column` and `data.trim_idle` to the sources with these `indexes`.

    Raises:
        UserError: A setting names what the shards lack, or could have no effect on them.
    """
    notes: list[str] = []
    excluded = _listed_episodes(indexes, settings.exclude_episodes, notes)
    if settings.success_column:
        failed = _failed_episodes(indexes, settings.success_column, notes)
        excluded = [listed | more for listed, more in zip(excluded, failed, strict=True)]
    spans = [_whole_episodes(index) for index in indexes]
    if settings.trim_idle:
        if not any(index.source.action_dim for index in indexes):
            raise UserError("data.trim_idle needs demos, and these shards hold only video; set it to false")
        preload([index for index in indexes if index.source.action_dim], ["facts"])
        spans = [_moving_windows(*source, notes) for source in zip(indexes, spans, strict=True)]
    return Filtered(excluded, spans, notes)


def _whole_episodes(index: SourceIndex) -> np.ndarray:
    windows = index.episodes["windows"] // index.source.copies
    return np.stack([np.zeros_like(windows), windows], 1)


def _listed_episodes(
    indexes: Sequence[SourceIndex], listed: dict[str, tuple[int, ...]], notes: list[str]
) -> list[np.ndarray]:
    """Returns, for each source, a mask of the episodes whose numbers are `listed` under its name."""
    names = [index.source.name for index in indexes]
    for name in listed:
        if name not in names:
            raise UserError(f"data.exclude_episodes: the shards have no source named {name!r}; {suggest(name, names)}")
    masks = []
    for name, index in zip(names, indexes, strict=True):
        numbers = index.episodes["number"]
        wanted = listed.get(name, ())
        masks.append(np.isin(numbers, wanted))
        if wanted:
            known = {*numbers.tolist(), *(entry.episode for entry in index.stored.skipped)}
            if unknown := sorted(set(wanted) - known):
                raise UserError(
                    f"data.exclude_episodes: {name} has no episode {format_list([str(number) for number in unknown])}; "
                    f"its numbers lie between {min(known)} and {max(known)}"
                )
            notes.append(f"excluded by number: {masks[-1].sum():,} episodes of {name}")
    return masks


def _failed_episodes(indexes: Sequence[SourceIndex], column: str, notes: list[str]) -> list[np.ndarray]:
    """Returns, for each source, a mask of the episodes in which `column` is never true. One that lacks it has none."""
    preload(indexes, ["facts"])
    if all(column not in index.flag_columns for index in indexes):
        known = sorted({name for index in indexes for name in index.flag_columns})
        hint = suggest(column, known) if known else "they have none, so unset it"
        raise UserError(f"data.success_column: no source has a column of outcomes named {column!r}; {hint}")
    masks = []
    for index in indexes:
        name = index.source.name
        succeeded = index.episode_flags(column)
        if succeeded is None:
            succeeded = np.ones(len(index.episodes), bool)
            notes.append(f"kept whole, since it has no {column}: {name}")
        else:
            notes.append(f"excluded, since {column} is never true: {(~succeeded).sum():,} episodes of {name}")
        masks.append(~succeeded)
    return masks


def _moving_windows(index: SourceIndex, whole: np.ndarray, notes: list[str]) -> np.ndarray:
    """Returns the part of each episode's `whole` span of windows in which the robot moves. Video is not trimmed."""
    source = index.source
    if not source.action_dim:
        return whole
    first_frames, stop_frames = index.motion()
    windows = whole[:, 1]
    # Both ends are rounded outward, so that a stride loses none of the motion.
    starts = np.minimum(first_frames // source.stride, windows - 1)
    stops = np.clip(-(-stop_frames // source.stride), starts + 1, windows)
    notes.append(f"trimmed as idle: {(windows - (stops - starts)).sum():,} windows of {source.name}")
    return np.stack([starts, stops], 1)
