"""Checks and normalises the actions that a chunk must continue from, for real-time chunking."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from wamkit.configs.errors import UserError
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.data.normalization import Normalizer, OutlierDetector, to_relative
from wamkit.pipeline.inference.guards import describe_values


class Prefix(NamedTuple):
    """The actions that a robot executes while it waits for a chunk. There is one row for each step of the delay."""

    raw: np.ndarray  # in the robot's units
    normalized: Tensor  # as the model saw such actions in training


class PrefixNormalizer:
    """Turns what is left of a robot's previous chunk into the prefix of its next one, for the model of `spec`."""

    def __init__(self, spec: ModelSpec) -> None:
        scaling = spec.scaling
        self._spec = spec
        self._find_outliers = OutlierDetector(scaling.absolute_action)
        self._normalizer = Normalizer(scaling.action, scaling.mode, scaling.as_released)

    def __call__(self, left_over: ArrayLike | None, delay: int | None, raw_state: Tensor) -> Prefix | None:
        """Returns the first `delay` rows of `left_over` as a prefix, or None if there is no delay.

        Args:
            left_over: The `prev_chunk_left_over` of `Policy.act`.
            delay: Its `inference_delay`.
            raw_state: The new observation's state. Relative actions are measured from it, and not from the old one.

        Raises:
            UserError: The model cannot bridge `delay`, or the actions are too few, malformed or far from the data.
        """
        rows = self._as_rows(left_over)
        if delay is None:
            if len(rows):
                raise UserError("prev_chunk_left_over needs inference_delay, the number of its rows to continue from")
            return None
        self._check_delay(delay)
        if len(rows) < delay:
            # Repeating the last row would tell the model of moves that the robot does not make.
            raise UserError(
                f"inference_delay={delay} needs that many rows of prev_chunk_left_over, and it has {len(rows)}; "
                f"a robot that waits after its last action gives inference_delay={len(rows)}"
            )
        if not delay:
            return None
        raw = rows[:delay]
        self._check_values(raw)
        learned = to_relative(torch.from_numpy(raw)[None], raw_state[None], self._spec.scaling.relative)[0]
        return Prefix(raw, self._normalizer.normalize(learned))

    def _check_delay(self, delay: object) -> None:
        if isinstance(delay, bool) or not isinstance(delay, int | np.integer) or delay < 0:
            raise UserError(f"inference_delay should be a whole number of actions from 0, as an int, not {delay!r:.40}")
        if delay > (most := self._spec.architecture.max_delay):
            raise UserError(
                f"inference_delay={delay} is more than this model's max_delay of {most}; "
                "shorten the delay, or fine-tune the model with a larger model.max_delay"
            )

    def _as_rows(self, left_over: ArrayLike | None) -> np.ndarray:
        size = self._spec.inputs.action_dim
        expected = f"prev_chunk_left_over should be numbers of the shape [rows, {size}]"
        try:
            with np.errstate(over="ignore"):
                rows = np.array([] if left_over is None else left_over, np.float32)
        except (TypeError, ValueError, OverflowError):
            raise UserError(expected) from None
        if rows.shape != (0,) and rows.shape[1:] != (size,):
            raise UserError(f"{expected}, not {list(rows.shape)}")
        return rows

    def _check_values(self, rows: np.ndarray) -> None:
        for number, row in enumerate(rows):
            if not np.isfinite(row).all():
                raise UserError(f"row {number} of prev_chunk_left_over is not finite")
            if (is_outlier := self._find_outliers(row)).any():
                names = self._spec.inputs.action_names
                found = describe_values("action", names, self._spec.scaling.absolute_action, row, is_outlier)
                raise UserError(
                    f"row {number} of prev_chunk_left_over is far outside the training data: {found}; "
                    "send the actions as they were returned"
                )
