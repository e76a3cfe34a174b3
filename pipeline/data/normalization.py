"""Normalises actions and states, with the statistics stored in the model. Training and acting share one rule:

- A constant value is 0 to the model, and is returned as that constant.
- A rare value widens the spread, so that all of the data lies within ±LIMIT and no action target is clamped.
- A state outside the data is clamped to ±LIMIT, and one far outside it is refused.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wamkit.configs.spec import MIN_RANGE, Normalization, RelativeActions, Scaling, Statistics

LIMIT = 5.0
FAR = 5.0  # A value may lie this many times its own size outside the data.
UNIT_FACTORS = (180 / np.pi, 100, 1000)  # These are degrees to a radian, and centimetres and millimetres to a metre.


class Normalizer:
    """Maps an action or a state from the robot's units to the model's, and back.

    Args:
        statistics: Those of the action or the state.
        mode: `minmax` maps the data's range to [−1, 1], `quantile` its middle 98%, and `meanstd` standardises it.
        as_released: Whether to normalise as Fast-WAM's training does, which gives nearly constant values no care.
    """

    def __init__(self, statistics: Statistics, mode: Normalization, as_released: bool = False) -> None:
        low, high, mean, std = (
            torch.tensor(values, dtype=torch.float64)
            for values in (statistics.min, statistics.max, statistics.mean, statistics.std)
        )
        constant = torch.from_numpy(is_constant(statistics))
        if mode == "minmax":
            self.centre = torch.where(constant, low, (low + high) / 2)
            self.spread = torch.where(constant, 1.0, (high - low) / 2)
        elif mode == "quantile":
            q01, q99 = torch.tensor([statistics.q01, statistics.q99], dtype=torch.float64)
            self.centre = (q01 + q99) / 2
            # The percentiles of a value that is nearly always the same, such as a rarely closed gripper, coincide.
            farthest = torch.maximum(high - self.centre, self.centre - low)
            self.spread = torch.where(constant, 1.0, torch.maximum((q99 - q01) / 2, farthest / LIMIT))
        else:
            self.centre = mean
            self.spread = std + 1e-8
        self.always_zero = torch.zeros_like(constant) if as_released else constant
        self._offset = torch.where(constant, mean.clamp(low, high), self.centre)
        # A constant's prediction is multiplied by 0 and not replaced, so that a fault in the model still shows as NaN.
        self._gain = self.spread.masked_fill(constant, 0)

    def normalize(self, values: Tensor, limit: float = LIMIT) -> Tensor:
        """Returns `values` [..., size] in the model's units, as float32 clamped to ±`limit`."""
        return _normalize(values, self.centre, self.spread, self.always_zero, limit)

    def unnormalize(self, values: Tensor) -> Tensor:
        """Returns `values` [..., size] in the robot's units, as float32. They are not clamped."""
        return (values * self._gain + self._offset).float()

    def is_clamped(self, values: Tensor) -> Tensor:
        """Returns which of `values`, in the robot's units, `normalize` would clamp."""
        # This leaves room for rounding, since `widen_std` puts the data's extremes right at the limit.
        return self.normalize(values, torch.inf).abs() > LIMIT + 1e-3


class StackedNormalizers:
    """The `normalizers` of several robots as tables, so that a batch takes one pass however many robots it has.

    Each is padded to `size` values, and leaves the padding as it is.
    """

    def __init__(self, normalizers: Sequence[Normalizer], size: int) -> None:
        def stack(rows: list[Tensor], padding: float) -> Tensor:
            return torch.stack([functional.pad(row, (0, size - len(row)), value=padding) for row in rows])

        self._centre = stack([each.centre for each in normalizers], 0)
        self._spread = stack([each.spread for each in normalizers], 1)
        self._always_zero = stack([each.always_zero for each in normalizers], False)

    def normalize(self, values: Tensor, robot: Tensor, limit: float = LIMIT) -> Tensor:
        """Returns `values` [..., size] as each one's `robot` [...] normalises them."""
        return _normalize(values, self._centre[robot], self._spread[robot], self._always_zero[robot], limit)


def _normalize(values: Tensor, centre: Tensor, spread: Tensor, always_zero: Tensor, limit: float) -> Tensor:
    return ((values - centre) / spread).clamp(-limit, limit).masked_fill(always_zero, 0).float()


def quantiles_as_meanstd(scaling: Scaling) -> Scaling:
    """Returns a `meanstd` scaling that maps values as a `quantile` one does, for code that knows no quantiles."""
    if scaling.mode != "quantile":
        return scaling
    changes: dict[str, object] = {"mode": "meanstd"}
    for part, statistics in (("action", scaling.action), ("state", scaling.state)):
        normalizer = Normalizer(statistics, "quantile")
        centre = tuple(normalizer.centre.tolist())
        spread = tuple(normalizer.spread.tolist())
        changes[part] = Statistics(min=statistics.min, max=statistics.max, mean=centre, std=spread)
    return scaling.model_copy(update=changes)


def to_relative(actions: Tensor, state: Tensor, relative: RelativeActions | None) -> Tensor:
    """Returns `actions` [B, K, A] less `state` [B, S] in the `relative` values, all in the robot's units."""
    return to_absolute(actions, -state, relative) if relative else actions


def to_absolute(actions: Tensor, state: Tensor, relative: RelativeActions | None) -> Tensor:
    """Undoes `to_relative`, and takes the same arguments."""
    if relative is None:
        return actions
    shifted = actions.clone()
    shifted[..., list(relative.action_values)] += state[:, None, list(relative.state_values)]
    return shifted


def is_constant(statistics: Statistics) -> np.ndarray:
    """Returns which values of the action or the state never really change in the data."""
    return np.subtract(statistics.max, statistics.min) < MIN_RANGE


def widen_std(statistics: Statistics) -> Statistics:
    """Returns `statistics` with each `std` raised, where needed, until `meanstd` maps the whole range into ±LIMIT."""
    farthest = np.maximum(np.subtract(statistics.max, statistics.mean), np.subtract(statistics.mean, statistics.min))
    # A constant gets a `std` of 1, because Fast-WAM's code divides by it when it loads an exported model.
    std = np.where(is_constant(statistics), 1.0, np.maximum(statistics.std, farthest / LIMIT))
    return statistics.model_copy(update={"std": tuple(std.tolist())})


class OutlierDetector:
    """Finds values that no pose of the data's robot explains, so that their unit or their order must be wrong.

    Args:
        statistics: Those of the action or the state in the training data.
    """

    def __init__(self, statistics: Statistics) -> None:
        self._low = low = np.array(statistics.min)
        self._high = high = np.array(statistics.max)
        self._moves = ~is_constant(statistics)
        # A joint that hardly moved in the demos may move as far as the others, and an angle may change its sign.
        usual_range = np.median((high - low)[self._moves]) if self._moves.any() else 0.0
        size = np.max([high - low, np.abs(low), np.abs(high)], axis=0).clip(min=usual_range)
        self._lowest = low - FAR * size
        self._highest = high + FAR * size
        # A value can be seen to shrink only if the data keeps it well away from zero.
        least_magnitude = np.abs(np.clip(0, low, high))
        self._avoids_zero = self._moves & (least_magnitude > usual_range / 10)
        self._shrunk_below = least_magnitude / 10

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Returns a boolean for each of a vector's `values`, which is true if that value is an outlier."""
        too_large = self._moves & ((values < self._lowest) | (values > self._highest))
        # Values in too large a unit shrink toward zero. Several must do so together, and by the ratio of two units.
        shrunk = self._avoids_zero & (np.abs(values) < self._shrunk_below)
        if shrunk.sum() > 1 and any(self._in_range(values * factor)[shrunk].all() for factor in UNIT_FACTORS):
            return too_large | shrunk
        return too_large

    def _in_range(self, values: np.ndarray) -> np.ndarray:
        return (self._low <= values) & (values <= self._high)


def value_label(part: str, names: Sequence[str], index: int) -> str:
    """Returns how a message names value `index` of the `part` "action" or "state", as in `state[2] (elbow)`."""
    return f"{part}[{index}] ({names[index]})" if names else f"{part}[{index}]"
