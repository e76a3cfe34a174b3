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
    ms: float


def choose_fast_paths(offered: Sequence[str], try_paths: Callable[[list[str]], Trial], tolerance: float) -> list[str]:
    """Adds one path at a time, and keeps it if the chunk agrees with the plain one and is no slower for it.

    Args:
        offered: The paths that suit the model, in the order in which to try them.
        try_paths: Runs a chunk with the given paths, always on the same inputs.
        tolerance: How far the actions may differ, as a share of how far the plain chunk moves them.

    Returns:
        The paths to use.
    """
    if not offered:
        return []
    chosen: list[str] = []
    plain = best = try_paths(chosen)
    for path in offered:
        try:
            trial = try_paths([*chosen, path])
        except Exception as error:  # A GPU may have too little shared memory for a kernel, for example.
            log.warning("Not using the %s, which this GPU cannot run: %s", path, error)
            continue
        difference = (trial.movement - plain.movement).norm()
        distance = plain.movement.norm()
        log.debug("%s: %.2f ms, from %.2f; the actions differ by %.4f", path, trial.ms, best.ms, difference / distance)
        if not difference <= tolerance * distance:  # This form also refuses NaN.
            log.warning("Not using the %s, which changed the actions by %.1f%%.", path, 100 * difference / distance)
        elif trial.ms <= best.ms:
            chosen.append(path)
            best = trial
    return chosen
