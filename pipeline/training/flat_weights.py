"""Packs a model's trained weights into a few flat parameters, so that ZeRO handles dozens of tensors, not 1,291."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from wamkit.pipeline.model.weights import WeightInfo

# The fastest kernels need a tensor's address to be a multiple of 256 bytes, and NCCL's a multiple of 16.
WEIGHT_ALIGNMENT = 128
SHARE_ALIGNMENT = 8


class FlatWeights(nn.Module):
    """One parameter that holds several weights of a model end to end, and takes them out of that model.

    The model has those weights, as views of the parameter, only between `bind` and `unbind`. Otherwise they are None,
    so that a stale value can never be used. Autograd joins the views' gradients into the parameter's.

    Args:
        model: The model, whose `weights` are on the meta device.
        weights: The weights to hold.
        data_size: The number of ranks that will share the parameter. It is padded so that their shares are equal.
        device: Where the parameter is allocated, as zeros.

    Attributes:
        weights: The weights, in the order in which they lie in `values`.
    """

    def __init__(self, model: nn.Module, weights: list[WeightInfo], data_size: int, device: torch.device) -> None:
        super().__init__()
        parameters = {weight: model.get_parameter(weight.name) for weight in weights}
        # A weight of an odd size would misalign all that follow it.
        self.weights = sorted(weights, key=lambda weight: parameters[weight].numel() % WEIGHT_ALIGNMENT != 0)
        self._shapes = [parameters[weight].shape for weight in self.weights]
        self._sizes = [shape.numel() for shape in self._shapes]
        if padding := -sum(self._sizes) % (SHARE_ALIGNMENT * data_size):
            self._sizes.append(padding)
        self.values = nn.Parameter(torch.zeros(sum(self._sizes), dtype=parameters[weights[0]].dtype, device=device))
        places = [weight.name.rpartition(".") for weight in self.weights]
        # `setattr` refuses a plain tensor in a parameter's place, so this writes where `functional_call` does.
        self._places: list[tuple[dict[str, Any], str]] = [
            (model.get_submodule(path)._parameters, name) for path, _, name in places
        ]
        self.unbind()

    def forward(self) -> Tensor:
        """Returns all values. It is a module's call because that is what makes ZeRO gather them."""
        return self.values.view(-1)  # ZeRO would never free a parameter that is returned as it is.

    def split(self, values: Tensor) -> list[Tensor]:
        """Returns a view of each weight in `values`, which is laid out like the parameter."""
        pieces = zip(values.split(self._sizes), self._shapes, strict=False)  # This leaves out the padding.
        return [piece.view(shape) if len(shape) > 1 else piece for piece, shape in pieces]

    def join(self, tensors: Iterable[Tensor]) -> Tensor:
        """Returns float32 values that are laid out like the parameter, from one tensor for each weight."""
        values = torch.zeros(sum(self._sizes), device=self.values.device)
        for view, tensor in zip(self.split(values), tensors, strict=True):
            view.copy_(tensor)
        return values

    def bind(self) -> None:
        """Gives the model its weights, until the backward pass has made their gradient."""
        values = self()
        if values.requires_grad:
            values.register_hook(lambda _: self.unbind())
        for (parameters, name), view in zip(self._places, self.split(values), strict=True):
            parameters[name] = view
        self.is_bound = True

    def unbind(self) -> None:
        """Takes the weights out of the model again."""
        for parameters, name in self._places:
            parameters[name] = None
        self.is_bound = False


def group_weights(model: nn.Module, table: list[WeightInfo], limit: int, is_split: bool) -> list[list[WeightInfo]]:
    """Returns the weights of `table` in groups, each of which can be one `FlatWeights`.

    A group has weights of one expert. It holds either as many whole layers as fit in `limit` values, but at least one,
    or all that is outside the layers.

    Args:
        model: The model that has the weights.
        table: The weights to group.
        limit: The number of values above which a group takes no further layer.
        is_split: Whether tensor parallelism has split the layers. Their unsplit weights then go with those outside the
            layers, since the gradient's norm counts a parameter either on every peer or on one.
    """
    outside = defaultdict(list)
    layers: dict[str, dict[int, list[WeightInfo]]] = defaultdict(lambda: defaultdict(list))
    for weight in table:
        layer = layer_of(weight)
        if layer is None or (is_split and weight.split_axis is None):
            outside[weight.expert].append(weight)
        else:
            layers[weight.expert][layer].append(weight)

    groups = list(outside.values())
    for expert_layers in layers.values():
        room = 0
        for _, weights in sorted(expert_layers.items()):
            size = sum(model.get_parameter(weight.name).numel() for weight in weights)
            if size > room:
                groups.append([])
                room = limit
            groups[-1] += weights
            room -= size
    return groups


def layer_of(weight: WeightInfo) -> int | None:
    """Returns the number of the layer whose block or projection of the context has `weight`, if there is one."""
    match = re.match(r"\w+\.(?:blocks|readers)\.(\d+)\.", weight.name)
    return int(match[1]) if match else None
