"""Brings the actions and states of a batch, whose samples may be of several robots, into the model's units."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.data.normalization import LIMIT, Normalizer, StackedNormalizers, to_relative


class BatchNormalizer:
    """Normalises each sample with its own robot's statistics. Shape letters are in model/batch.py.

    Args:
        spec: The spec of the model.
        zero_pad_actions: The positions of the action values that become 0 past an episode's end.
    """

    def __init__(self, spec: ModelSpec, zero_pad_actions: Sequence[int]) -> None:
        robots = spec.robots or (spec,)
        scalings = [robot.scaling for robot in robots]
        action_dim = spec.inputs.action_dim
        state_dim = spec.inputs.state_dim
        actions = [Normalizer(each.action, each.mode, each.as_released) for each in scalings]
        states = [Normalizer(each.state, each.mode, each.as_released) for each in scalings]
        self._action = StackedNormalizers(actions, action_dim)
        self._state = StackedNormalizers(states, state_dim)
        # Making actions relative is linear in the state, so each robot's is a matrix [S, A] of 0 and -1.
        zeros = torch.zeros(state_dim, 1, action_dim)
        self._shifts = torch.stack([to_relative(zeros, torch.eye(state_dim), each.relative)[:, 0] for each in scalings])
        self._has_relative = any(each.relative for each in scalings)
        self._action_limit = LIMIT if scalings[0].as_released else torch.inf
        positions = torch.arange(action_dim)
        self._pads_with_zero = torch.isin(positions, torch.tensor(zero_pad_actions, dtype=torch.int64))
        self._value_masks = positions < torch.tensor([robot.inputs.action_dim for robot in robots])[:, None]

    def value_mask(self, robot: Tensor) -> Tensor:
        """Returns which action values [B, A] the `robot` [B] of each sample has."""
        return self._value_masks[robot]

    def actions(self, actions: Tensor, state: Tensor, is_pad: Tensor, robot: Tensor) -> Tensor:
        """Returns the raw `actions` [B, K, A] normalised, given the raw `state` [B, S] and the padding [B, K]."""
        actions = actions.masked_fill(is_pad[..., None] & self._pads_with_zero, 0)
        if self._has_relative:
            actions = actions + (state[..., None] * self._shifts[robot]).sum(1, keepdim=True)
        actions = self._action.normalize(actions, robot[:, None], self._action_limit)
        # Padding is no target, but the model reads it, and a value of 0 may lie far outside the data.
        return torch.where(is_pad[..., None], actions.clamp(-LIMIT, LIMIT), actions)

    def state(self, state: Tensor, robot: Tensor) -> Tensor:
        """Returns the raw `state` [B, S] normalised."""
        return self._state.normalize(state, robot)
