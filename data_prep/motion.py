"""Finds the frames of a demo in which the robot moves. In doubt a frame counts as moving, since idle ones are cut."""

import numpy as np

from wamkit.configs.spec import MIN_RANGE
from wamkit.data_prep.sources.episodes import EpisodeRows
from wamkit.data_prep.sources.health import Profile

MOTION_SHARE = 0.01  # of a value's range
END_FRAMES = 16  # A sensor's noise is measured on this many frames, at the quieter end of the episode.
NOISE_FACTOR = 5
MAX_NOISE_SHARE = 0.05  # of the widest value's range, so that jerky motion is not taken for noise


def find_motion(rows: EpisodeRows, profiles: dict[str, Profile]) -> tuple[int, int]:
    """Returns the first frame of `rows` at which the robot moves, and one past the last.

    `profiles` has the usual ranges of the action and the state. Action-free video, and an episode in which nothing
    moves, get their whole length.
    """
    length = len(rows.instructions)
    if rows.actions is None or length < 3:
        return 0, length
    tolerance = _tolerance(rows.actions, profiles["action"])
    # A switch, such as a gripper's command, takes exactly two values.
    is_switch = ((rows.actions == rows.actions.min(0)) ^ (rows.actions == rows.actions.max(0))).all(0)
    if rows.states is None:
        frames = _changes(rows.actions, tolerance) + _nonzero_deltas(rows.actions, tolerance, is_switch)
    else:
        changes = _changes(rows.states, _tolerance(rows.states, profiles["state"]))
        # A state shows what the action of the frame before it did. If the last one is new, the robot has not stopped.
        frames = [frame - 1 for frame in changes] + [frame for frame in changes if frame == length - 1]
        # The state may lack the gripper, or the recording may end before the gripper follows its command.
        frames += _changes(rows.actions[:, is_switch], tolerance[is_switch])
    return (min(frames), max(frames) + 1) if frames else (0, length)


def _tolerance(values: np.ndarray, profile: Profile) -> np.ndarray:
    """Returns how far each of `values` [frames, size] may stray while the robot is at rest."""
    ranges = np.ptp(values, axis=0)
    if profile.low:
        ranges = np.maximum(ranges, np.subtract(profile.high, profile.low))
    # Smooth motion hardly shows in second differences, and noise does.
    jitter = np.abs(np.diff(values, 2, axis=0))
    noise = np.minimum(jitter[:END_FRAMES].mean(0), jitter[-END_FRAMES:].mean(0))
    noise = np.minimum(NOISE_FACTOR * noise, MAX_NOISE_SHARE * ranges.max())
    return np.maximum(np.maximum(MOTION_SHARE * ranges, noise), MIN_RANGE)


def _changes(values: np.ndarray, tolerance: np.ndarray) -> list[int]:
    """Returns the frame at which `values` leave their first row, and the one from which they stay at their last."""
    left = np.flatnonzero((np.abs(values - values[0]) > tolerance).any(1))
    not_arrived = np.flatnonzero((np.abs(values - values[-1]) > tolerance).any(1))
    return [*left[:1].tolist(), *(not_arrived[-1:] + 1).tolist()]


def _nonzero_deltas(actions: np.ndarray, tolerance: np.ndarray, is_switch: np.ndarray) -> list[int]:
    """Returns the frames with an action other than zero, if the actions look like deltas: a steady one is motion."""
    is_zero = np.abs(actions) <= tolerance
    if not is_switch.all():
        is_zero = is_zero[:, ~is_switch]  # A closed gripper is no motion.
    deltas = is_zero[is_zero.sum(1).argmax()]
    if deltas.mean() <= 0.5:
        return []
    return [int(frame) for frame in np.flatnonzero(~is_zero[:, deltas].all(1))]
