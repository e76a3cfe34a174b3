"""Refuses to thin demos whose actions are changes, since each dropped action would be motion that is lost."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from wamkit.configs.errors import UserError
from wamkit.configs.spec import MIN_RANGE
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.episodes import EpisodeRows, SourceEpisode
from wamkit.data_prep.sources.health import sample_rows
from wamkit.data_prep.sources.thinning import ThinnedReader

log = logging.getLogger(__name__)

# These are correlations: of an action value with a state value, and with that value's change over a step.
TRACKS_STATE = 0.9
TRACKS_CHANGE = 0.5
_CHANGE_NAME = re.compile(r"delta|velocit|twist|(?<![a-z])vel(?![a-z])|qvel", re.IGNORECASE)


def check_thinning(reader: SourceReader, episodes: Sequence[SourceEpisode]) -> None:
    """Raises `UserError` if `reader` thins actions that look like changes, judged on a sample of its `episodes`."""
    if not isinstance(reader, ThinnedReader) or not reader.action_dim or reader.settings.trust_values:
        return
    url = reader.folder.url
    recorded_episodes = list(map(reader.as_recorded, episodes))
    if reason := _named_as_changes(reader) or _moves_as_changes(reader.recorded, recorded_episodes):
        raise UserError(
            f"prepare.thin={reader.thin} would drop actions of {url} that look like changes: {reason}. Leave it out, "
            "and use a longer prepare.horizon; or, if they are absolute targets, set prepare.trust_values=true"
        )
    if not reader.state_dim:
        log.warning("%s has no state that could show its actions to be absolute targets, as prepare.thin needs", url)


def _named_as_changes(reader: SourceReader) -> str | None:
    if reader.format == "LIBERO":
        return "LIBERO records changes of the hand's pose"
    name = next(filter(_CHANGE_NAME.search, [*reader.action, *reader.names("action")]), None)
    return f"one is named {name}" if name else None


def _moves_as_changes(reader: SourceReader, episodes: Sequence[SourceEpisode]) -> str | None:
    sample = sample_rows(reader, episodes) if reader.state_dim else []
    if not (steps := [_steps(rows) for rows in sample if len(rows.instructions) > 1]):
        return None
    actions, states, changes = map(np.concatenate, zip(*steps, strict=True))
    # A constant, or a command with two levels as a gripper has, is the same at any rate.
    moving = [i for i, values in enumerate(actions.T) if np.ptp(values) > MIN_RANGE and len(np.unique(values)) > 2]
    with_state = _best_correlation(actions, states)
    with_change = _best_correlation(actions, changes)
    for i in moving:
        if with_state[i] < TRACKS_STATE and with_change[i] > max(TRACKS_CHANGE, with_state[i]):
            names = reader.names("action")
            return f"action {names[i] if names else i} follows the change of the state, and not the state"
    if moving and with_state[moving].max() < TRACKS_STATE:
        return "none of them follows the state"
    return None


def _steps(rows: EpisodeRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each action but the last, the state that it led to, and the change of the state."""
    assert rows.actions is not None and rows.states is not None
    return rows.actions[:-1], rows.states[1:], np.diff(rows.states, axis=0)


def _best_correlation(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns, for each column of `values`, the size of its largest correlation with a column of `others`."""
    centred = [array - array.mean(0, np.float64) for array in (values, others)]
    first, second = (array / np.maximum(np.linalg.norm(array, axis=0), 1e-12) for array in centred)
    return np.abs(first.T @ second).max(1)
