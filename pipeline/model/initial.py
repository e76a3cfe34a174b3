"""Initial values of single weights: random ones, or the action expert's as resized from the video expert's."""

import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from wamkit.checkpoints.tensors import Shapes


class SkipInitialization(TorchFunctionMode):
    """Makes `torch.nn.init` do nothing. On the meta device it sets no value, yet takes most of a model's building."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def random_weight(name: str, shapes: Shapes, seed: int) -> Tensor:
    """Returns PyTorch's usual initial value for the stored weight `name`, given the `shapes` of all weights.

    The value depends only on `seed` and the name, so it is the same in every parallel layout.
    """
    shape = shapes[name]
    layer, _, kind = name.rpartition(".")
    if layer.rpartition(".")[2].startswith("norm"):
        return torch.ones(shape) if kind == "weight" else torch.zeros(shape)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if kind == "modulation":
        return torch.from_numpy(generator.standard_normal(shape, np.float32)).div_(math.sqrt(shape[-1]))
    fan_in = math.prod(shapes[f"{layer}.weight"][1:])
    bound = 1 / math.sqrt(fan_in)
    return torch.from_numpy(generator.random(shape, np.float32)).sub_(0.5).mul_(2 * bound)


def resize_weight(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resizes a `tensor` of the video expert to the action expert's `shape`, by linear interpolation on each axis."""
    resized = tensor.float()
    for axis, size in enumerate(shape):
        if resized.shape[axis] != size:
            lines = resized.movedim(axis, -1)
            stretched = F.interpolate(lines.reshape(1, -1, lines.shape[-1]), size, mode="linear", align_corners=True)
            resized = stretched.view(*lines.shape[:-1], size).movedim(-1, axis)
    if len(shape) > 1:
        # This keeps the magnitude of a layer's output when it has fewer inputs.
        resized = resized * math.sqrt(tensor.shape[-1] / shape[-1])
    return resized.contiguous()
