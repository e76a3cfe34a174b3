"""Weights that are changed as they are read: cast as an export stores them, or cut down to one robot's."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from wamkit.checkpoints.tensors import Shapes, new_tensor, shapes_of
from wamkit.configs.errors import UserError
from wamkit.configs.spec import Inputs

ACTION_ENCODER = "mixtures.action.action_encoder"
ACTION_HEAD = "mixtures.action.head"
PROPRIO_ENCODER = "proprio_encoder"


class WeightsView(Mapping[str, Tensor]):
    """Some of the `stored` weights, with these `shapes`. Each look-up calls `read`, so none is held in memory."""

    def __init__(self, stored: Mapping[str, Tensor], shapes: Shapes, read: Callable[[str], Tensor]) -> None:
        self.shapes = shapes
        self.checksums = getattr(stored, "checksums", None)
        self._read = read

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def is_finite(tensor: Tensor) -> bool:
    """Returns whether all values of `tensor` are finite."""
    # The minimum and maximum are NaN if any value is, and this takes one pass and no memory.
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def cast(tensors: Mapping[str, Tensor], name: str, dtype: torch.dtype) -> Tensor:
    """Returns a contiguous copy of `tensors[name]` as `dtype`, and refuses values that are not finite."""
    stored = tensors[name].detach()
    tensor = new_tensor(stored.shape, dtype, stored.device).copy_(stored)
    if not is_finite(tensor):
        raise UserError(f"{name} has values that are not finite; take an earlier checkpoint")
    return tensor


def as_exported(stored: Mapping[str, Tensor], dtype: torch.dtype) -> WeightsView:
    """Returns the `stored` weights as an export of that `dtype` would hold them."""
    return WeightsView(stored, shapes_of(stored), lambda name: cast(stored, name, dtype))


def of_one_robot(stored: Mapping[str, Tensor], index: int, inputs: Inputs) -> WeightsView:
    """Returns an ordinary model's weights, from those `stored` for several robots.

    Args:
        stored: Weights whose end layers have a slice for each robot, padded to the largest sizes.
        index: The robot's position among them.
        inputs: The robot's own sizes.
    """
    every, action, state = slice(None), slice(inputs.action_dim), slice(inputs.state_dim)
    cuts: dict[str, tuple[int | slice, ...]] = {
        f"{ACTION_ENCODER}.weight": (index, every, action),
        f"{ACTION_ENCODER}.bias": (index,),
        f"{ACTION_HEAD}.weight": (index, action),
        f"{ACTION_HEAD}.bias": (index, action),
        f"{PROPRIO_ENCODER}.weight": (index, every, state),
        f"{PROPRIO_ENCODER}.bias": (index,),
    }
    shapes = {
        name: tuple(torch.empty(shape, device="meta")[cuts[name]].shape) if name in cuts else shape
        for name, shape in shapes_of(stored).items()
        if inputs.state_dim or not name.startswith(PROPRIO_ENCODER)
    }
    return WeightsView(stored, shapes, lambda name: stored[name][cuts[name]].clone() if name in cuts else stored[name])
