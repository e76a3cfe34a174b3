"""Chooses a chunk's optional fast paths by trying them, so that none is wrong or slow on a GPU that we have not met."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

log = logging.getLogger(__name__)

FUSED_ACTION = "fused action layers"
FUSED_VIDEO = "fused video layers"
SECOND_STREAM = "second stream"


class Trial(NamedTuple):
    """What one way of running a chunk gave."""

    movement: Tensor  # the actions less the noise from which they started
    is_repeatable: bool  # whether the actions were the same whatever had run before
    ms: float


def choose_fast_paths(
    offered: Sequence[str], try_paths: Callable[[list[str]], Trial], tolerance: float, wins: dict[str, bool]
) -> list[str]:
    """Adds one path at a time, and keeps it if the chunk agrees with the plain one and is no slower for it.

    Args:
        offered: The paths that suit the model, in the order in which to try them.
        try_paths: Runs a chunk with the given paths, always on the same inputs.
        tolerance: How far any action value may differ, as a share of the plain chunk's root mean square movement.
        wins: Which paths were no slower at an earlier start. These verdicts stand, so that every start rounds alike,
            and new ones are added. Agreement is checked anew, since the weights or the kernels may have changed.

    Returns:
        The paths to use.
    """
    candidates = [path for path in offered if wins.get(path, True)]
    if not candidates:
        return []
    chosen: list[str] = []
    plain = best = try_paths(chosen)
    distance = plain.movement.square().mean().sqrt()
    for path in candidates:
        try:
            trial = try_paths([*chosen, path])
        except Exception as error:  # A GPU may have too little shared memory for a kernel, for example.
            log.warning("Not using the %s, which this GPU cannot run: %.300s", path, error)
            continue
        difference = (trial.movement - plain.movement).abs().max()
        log.debug("%s: %.2f ms, from %.2f; the actions differ by %.4f", path, trial.ms, best.ms, difference / distance)
        if not difference <= tolerance * distance:  # This form also refuses NaN.
            log.warning("Not using the %s, which changed an action by %.1f%%.", path, 100 * difference / distance)
        elif not trial.is_repeatable:
            log.warning("Not using the %s, which gave different actions for the same inputs.", path)
        elif wins.setdefault(path, trial.ms <= best.ms):
            chosen.append(path)
            best = trial
    return chosen
