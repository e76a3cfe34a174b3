"""The linear layers whose sizes depend on the robot: the action encoder, the action head and the state encoder."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class PlainLinear(nn.Linear):
    """The end layer of a model of one robot. It takes the arguments of `StackedLinear`, and ignores the robot."""

    def forward(self, input: Tensor, robot: Tensor | None = None) -> Tensor:
        """Maps `input` [B, ..., in] to [B, ..., out]."""
        return super().forward(input)


class StackedLinear(nn.Module):
    """One linear layer for each robot, padded to the largest sizes and stacked into one weight and one bias.

    Each sample gathers its robot's slice. So every batch has the same shapes and kernels, and ZeRO gets a gradient for
    every parameter, whichever robots the batch holds.

    Args:
        in_sizes: How many leading inputs each robot has. The layer ignores the others.
        out_sizes: How many leading outputs each robot has. The others are zero.
    """

    def __init__(self, in_sizes: Sequence[int], out_sizes: Sequence[int]) -> None:
        super().__init__()
        self.in_sizes = tuple(in_sizes)
        self.out_sizes = tuple(out_sizes)
        self.weight = nn.Parameter(torch.empty(len(in_sizes), max(out_sizes), max(in_sizes)))
        self.bias = nn.Parameter(torch.empty(len(in_sizes), max(out_sizes)))

    def forward(self, input: Tensor, robot: Tensor) -> Tensor:
        """Maps `input` [B, ..., in] to [B, ..., out], each sample with the slice of its `robot` [B]."""
        rows = _zero_unused(input.reshape(len(robot), -1, input.shape[-1]), self.in_sizes, robot)
        # An embedding's backward pass sums in a fixed order, which that of plain indexing does not on a CPU.
        weight = F.embedding(robot, self.weight.flatten(1)).unflatten(1, self.weight.shape[1:])
        bias = F.embedding(robot, self.bias)
        output = torch.baddbmm(bias[:, None], rows, weight.mT)
        return _zero_unused(output, self.out_sizes, robot).view(*input.shape[:-1], -1)


def end_layer(in_sizes: Sequence[int], out_sizes: Sequence[int]) -> PlainLinear | StackedLinear:
    """Returns the layer that maps each robot's number of inputs to its number of outputs."""
    return PlainLinear(in_sizes[0], out_sizes[0]) if len(in_sizes) == 1 else StackedLinear(in_sizes, out_sizes)


@cache
def value_masks(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns which values [robots, largest size] each robot has. It is cached, since a copy to a GPU waits for it."""
    return (torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]).to(device)


def _zero_unused(values: Tensor, sizes: tuple[int, ...], robot: Tensor) -> Tensor:
    """Masking, and not only zero weights, keeps a cut-out slice equal to the whole under any objective."""
    if min(sizes) == max(sizes):
        return values
    return values * value_masks(sizes, values.device).index_select(0, robot)[:, None]
