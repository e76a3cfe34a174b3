"""Catches what is well formed but wrong: a state in other units, padded frames, and actions that are not finite."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import ModelSpec, Statistics
from wamkit.pipeline.data.normalization import Normalizer, OutlierDetector, value_label

log = logging.getLogger(__name__)

MIN_BAR_SHARE = 0.02  # A bar takes at least this share of a side, since some sensors have a dead row or two.


class StateNormalizer:
    """Normalises a robot's states. It refuses one far from the training data, and warns once of each clamped value."""

    def __init__(self, spec: ModelSpec) -> None:
        self._statistics = spec.scaling.state
        self._find_outliers = OutlierDetector(spec.scaling.state)
        self._names = spec.inputs.state_names
        self._normalizer = Normalizer(spec.scaling.state, spec.scaling.mode)
        self._reported = np.zeros(spec.inputs.state_dim, bool)

    def __call__(self, values: np.ndarray) -> Tensor:
        """Returns the normalised state for the float32 `values`."""
        is_outlier = self._find_outliers(values)
        if is_outlier.any():
            raise UserError(
                f"the state is far outside the training data: {self._describe(values, is_outlier)}; "
                "send its values in the units and the order of that data"
            )
        state = torch.from_numpy(values)
        newly_clamped = self._normalizer.is_clamped(state).numpy() & ~self._reported
        if newly_clamped.any():
            self._reported |= newly_clamped
            description = self._describe(values, newly_clamped)
            log.warning("the state is outside the training data, and is clamped: %s", description)
        return self._normalizer.normalize(state)

    def _describe(self, values: np.ndarray, mask: np.ndarray) -> str:
        return describe_values("state", self._names, self._statistics, values, mask)


def describe_values(part: str, names: Sequence[str], seen: Statistics, values: np.ndarray, mask: np.ndarray) -> str:
    """Returns in words the `values` under `mask`, with their ranges in the data. `part` is "action" or "state"."""
    lines = []
    for index in np.flatnonzero(mask).tolist():
        label = value_label(part, names, index)
        lines.append(f"{label} is {values[index]:.4g} (seen: {seen.min[index]:.4g} to {seen.max[index]:.4g})")
    return format_list(lines, 3)


def require_finite(actions: np.ndarray) -> np.ndarray:
    """Returns `actions`, or raises a `UserError` if one of them is infinite or NaN."""
    if not np.isfinite(actions).all():
        raise UserError("the model gave actions that are not finite, so none are returned; check its weights")
    return actions


def refuse_padding(camera: str, frame: np.ndarray) -> None:
    """Raises a `UserError` if the `frame` of `camera`, which is uint8 [height, width, 3], has black bars."""
    for sides, rows in (("above and below", frame), ("left and right", frame.swapaxes(0, 1))):
        if _has_bars(rows):
            raise UserError(
                f"{camera} is padded with black bars {sides}; send the camera's whole frame, of any size. "
                "For openpi's clients, serve with --preset aloha or droid and your cameras' --camera-size. "
                "If the training videos had such bars too, give allow_padding=True (--allow-padding)"
            )


def _has_bars(rows: np.ndarray) -> bool:
    """Padding is pure black, equally wide on both sides, and ends at a straight edge. A dark scene is not."""
    if rows[[0, -1]].any():
        return False
    lit = np.flatnonzero(rows.any((1, 2)))
    if not len(lit):
        return False
    before = lit[0]
    after = len(rows) - 1 - lit[-1]
    edges = rows[lit[[0, -1]]].any(2)
    is_even = abs(before - after) <= 1 and before >= max(2, MIN_BAR_SHARE * len(rows))
    fills_width = rows[:, 0].any() and rows[:, -1].any()
    return bool(is_even and fills_width and (edges.mean(1) > 0.5).all())
