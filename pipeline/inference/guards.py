"""Catches input that is well formed, but unlike anything in training: a state in other units, or padded frames."""

import logging

import numpy as np
import torch
from torch import Tensor

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.data.normalization import Normalizer, OutlierDetector, value_label

log = logging.getLogger(__name__)

MIN_BAR_SHARE = 0.02  # of a frame's side; some sensors have a dead row or two


class StateNormalizer:
    """Normalises a robot's states. It refuses one that is far out, and warns once of each value that it clamps."""

    def __init__(self, spec: ModelSpec) -> None:
        self._statistics = spec.scaling.state
        self._find_outliers = OutlierDetector(spec.scaling.state)
        self._names = spec.inputs.state_names
        self._scaler = Normalizer(spec.scaling.state, spec.scaling.mode)
        self._reported = np.zeros(spec.inputs.state_dim, bool)

    def __call__(self, values: np.ndarray) -> Tensor:
        if (wrong := self._find_outliers(values)).any():
            raise UserError(
                f"the state is far outside the training data: {self._describe(values, wrong)}; "
                "send its values in the units and the order of that data"
            )
        state = torch.from_numpy(values)
        if (clamped := self._scaler.is_clamped(state).numpy() & ~self._reported).any():
            self._reported |= clamped
            log.warning("the state is outside the training data, and is clamped: %s", self._describe(values, clamped))
        return self._scaler.normalize(state)

    def _describe(self, values: np.ndarray, chosen: np.ndarray) -> str:
        low, high = self._statistics.min, self._statistics.max
        lines = (
            f"{value_label('state', self._names, index)} is {values[index]:.4g} (seen: {low[index]:.4g} to {high[index]:.4g})"
            for index in np.flatnonzero(chosen).tolist()
        )
        return format_list(lines, 3)


def refuse_padding(camera: str, frame: np.ndarray) -> None:
    """`frame` is uint8 [height, width, 3]."""
    for sides, rows in (("above and below", frame), ("left and right", frame.swapaxes(0, 1))):
        if _has_bars(rows):
            raise UserError(
                f"{camera} is padded with black bars {sides}; send the camera's whole frame, of any size. "
                "For openpi's ALOHA client, serve with --preset aloha and your cameras' --camera-size. "
                "If the training videos had such bars too, give allow_padding=True (--allow-padding)"
            )


def _has_bars(rows: np.ndarray) -> bool:
    """Padding is pure black, equally wide on both sides, and ends at a straight edge. A dark scene is not."""
    if rows[[0, -1]].any() or not len(lit := np.flatnonzero(rows.any((1, 2)))):
        return False
    before, after = lit[0], len(rows) - 1 - lit[-1]
    edges = rows[lit[[0, -1]]].any(2)
    is_even = abs(before - after) <= 1 and before >= max(2, MIN_BAR_SHARE * len(rows))
    fills_width = rows[:, 0].any() and rows[:, -1].any()
    return bool(is_even and fills_width and (edges.mean(1) > 0.5).all())
