"""Checks what a reader returns, so that a faulty reader gives an error and never wrong shards.

A fault in the data is a `BrokenEpisode`. A fault in the reader's code is a plain `UserError`, which cannot be skipped.
"""

import json
import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from wamkit.configs.errors import UserError, describe_value
from wamkit.data_prep.sources.episodes import (
    BrokenEpisode,
    EpisodeRows,
    FrameRequest,
    Frames,
    SourceEpisode,
    join_columns,
)


def reader_fault(reader: object, problem: str) -> UserError:
    """Returns the error for a `problem` in the code of `reader`, which is a reader or its class."""
    reader_class = reader if isinstance(reader, type) else type(reader)
    return UserError(f"the reader {reader_class.__name__} is faulty: {problem}")


def is_built_in(reader_class: type) -> bool:
    """Returns whether `reader_class` is one of wamkit's own readers."""
    return reader_class.__module__.startswith("wamkit.")


def check_attributes(reader: Any) -> None:
    """Checks the attributes of a newly made `reader` that are needed to list its episodes."""
    if not hasattr(reader, "orders"):
        raise reader_fault(reader, "its __init__ must call super().__init__(folder, settings)")
    if not _is_strings(reader.cameras) or not (reader.cameras or is_built_in(type(reader))):
        raise reader_fault(reader, f'set `cameras` to a list of names, such as ["front"], not {reader.cameras!r:.100}')
    if reader.fps is not None and not (isinstance(reader.fps, Real) and 0 < float(reader.fps) < math.inf):
        raise reader_fault(reader, f"set `fps` to a positive number or None, not {reader.fps!r:.100}")


def check_storable(reader: Any) -> None:
    """Checks that the description of `reader` can be stored, and that the reader can be sent to other processes."""
    if not _is_strings(reader.instructions) or len(set(reader.instructions)) < len(reader.instructions):
        raise reader_fault(reader, "`instructions` must be a list that has each instruction once")
    try:
        json.dumps([reader.format, reader.options, reader.action_dim, reader.state_dim], allow_nan=False)
    except (TypeError, ValueError) as error:
        problem = f"`format`, `options`, `action_dim` and `state_dim` must be plain Python values ({error})"
        raise reader_fault(reader, problem) from None
    try:
        pickle.dumps(reader)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise reader_fault(reader, f"it cannot be pickled ({error}); keep no open file in an attribute") from None


def check_episodes(reader: object, episodes: Iterable[Any]) -> list[SourceEpisode]:
    """Returns the `episodes` that `reader` listed, with their numbers and lengths as plain integers."""
    if not isinstance(episodes, Iterable):
        raise reader_fault(reader, f"episodes() must return a list of SourceEpisode, not {describe_value(episodes)}")
    checked: list[SourceEpisode] = []
    for episode in episodes:
        if not _is_episode(episode):
            raise reader_fault(
                reader, f"episodes() must give SourceEpisode(number, name, length), not {episode!r:.200}"
            )
        lowest = checked[-1].number + 1 if checked else 0
        if not lowest <= episode.number < 2**32:
            problem = f"episode numbers must ascend and be from 0 to 2**32 - 1, but {episode.name} has {episode.number}"
            raise reader_fault(reader, problem)
        if not (type(episode.number) is type(episode.length) is int):
            episode = episode._replace(number=int(episode.number), length=int(episode.length))
        checked.append(episode)
    return checked


def check_rows(reader: object, episode: SourceEpisode, rows: Any) -> EpisodeRows:
    """Returns the `rows` that `reader` gave for `episode`, with its actions and states as float32."""
    if not isinstance(rows, EpisodeRows):
        raise reader_fault(reader, f"rows() must return EpisodeRows, not {describe_value(rows)}")
    if not (isinstance(rows.task, str) and _is_strings(rows.instructions)):
        raise reader_fault(reader, "rows() must give `task` as a str, and `instructions` as a list of one str a frame")
    if len(rows.instructions) != episode.length:
        raise BrokenEpisode(f"it has {len(rows.instructions)} instructions for {episode.length} frames")
    if not (isinstance(rows.flags, Mapping) and _is_strings(list(rows.flags))):
        raise reader_fault(
            reader, f"rows() must give `flags` as a dict by column name, not {describe_value(rows.flags)}"
        )
    for name, values in rows.flags.items():
        if np.asarray(values).dtype.kind not in "fiub":
            raise reader_fault(
                reader, f"the flag {name} must be a number or an array of them, not {describe_value(values)}"
            )
    actions = _check_values(reader, "actions", rows.actions, episode.length)
    states = _check_values(reader, "states", rows.states, episode.length)
    return rows._replace(actions=actions, states=states)


def check_frames(reader: object, request: FrameRequest, frames: Iterable[Any]) -> Frames:
    """Yields the `frames` that `reader` gave for `request`, and checks their type, shape and number."""
    if not isinstance(frames, Iterable):
        raise reader_fault(reader, f"frames() must yield arrays, but it returned {describe_value(frames)}")
    # Frames are held for a while, and another package's reader might decode them all into one buffer.
    must_copy = not is_built_in(type(reader))
    expected = len(request.wanted)
    asked = f"for the {expected} in request.wanted of {request.episode.name}"
    count = 0
    try:
        for count, frame in enumerate(frames, 1):
            if count > expected:
                raise reader_fault(reader, f"frames() gave too many frames {asked}")
            if not _is_frame(frame):
                raise reader_fault(reader, f"frames() must yield uint8 [height, width, 3], not {describe_value(frame)}")
            yield frame.copy() if must_copy else frame
    finally:
        if hasattr(frames, "close"):
            frames.close()
    if count < expected:
        raise reader_fault(reader, f"frames() gave {count} frames {asked}; raise BrokenEpisode if some are missing")


def _check_values(reader: object, name: str, values: Any, length: int) -> np.ndarray | None:
    if values is None:
        return None
    if not (isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "fiub"):
        raise reader_fault(
            reader, f"`{name}` must be an array of numbers, [frames, size], not {describe_value(values)}"
        )
    return join_columns({f"`{name}`": values}, length)


def _is_episode(episode: Any) -> bool:
    if not isinstance(episode, SourceEpisode):
        return False
    has_integers = isinstance(episode.number, Integral) and isinstance(episode.length, Integral)
    return has_integers and isinstance(episode.name, str)


def _is_frame(frame: Any) -> bool:
    is_image = isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim == 3
    return is_image and frame.shape[2] in (3, 4) and frame.size > 0


def _is_strings(items: Any) -> bool:
    if isinstance(items, str) or not isinstance(items, Sequence):
        return False
    return all(issubclass(item_type, str) for item_type in set(map(type, items)))
