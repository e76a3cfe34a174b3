"""Says under which names each weight of the model is stored, and how tensor parallelism splits it.

Everything stored uses the names and shapes of the released checkpoints, although the model fuses some of them.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from wamkit.checkpoints.reading import copy_tensors
from wamkit.checkpoints.tensors import Shapes, check_shapes, new_tensor, shapes_of
from wamkit.pipeline.model.network import WorldActionModel

# These weights are stored under other names. A fused weight is its stored parts, concatenated along the first axis.
STORED_AS = {
    r"blocks\.(\d+)\.self_attn\.qkv(?!\.lora_A)": [rf"blocks.\1.self_attn.{part}" for part in "qkv"],
    r"readers\.(\d+)\.kv(?!\.lora_A)": [rf"blocks.\1.cross_attn.{part}" for part in "kv"],
    r"readers\.(\d+)\.norm_k": [r"blocks.\1.cross_attn.norm_k"],
}
# Tensor parallelism cuts each stored part of these weights along this axis. The others are whole on every rank.
SPLIT_AXIS = {
    r"(\.qkv|\.kv|\.q|\.norm_q|\.norm_k|\.ffn\.0)\.(weight|bias)$": 0,
    r"(\.o|\.ffn\.2)\.weight$": 1,
}


class WeightInfo(NamedTuple):
    """How one parameter of the model is stored and split."""

    name: str  # its name in the model
    parts: tuple[str, ...]  # the names of its stored parts
    shape: tuple[int, ...]  # the shape of each part, before any split
    split_axis: int | None
    frozen: bool  # whether LoRA or `model.freeze_video` freezes it

    @property
    def expert(self) -> str:
        """The expert at whose rate it is trained: `video`, or for all else `action`."""
        return "video" if self.name.startswith("video.") else "action"

    def from_parts(self, parts: list[Tensor], tensor_rank: int, tensor_size: int) -> Tensor:
        """Returns, from the stored `parts`, the piece that peer `tensor_rank` of `tensor_size` holds."""
        if self.split_axis is not None:
            parts = [part.chunk(tensor_size, self.split_axis)[tensor_rank] for part in parts]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def to_parts(self, pieces: list[Tensor]) -> list[Tensor]:
        """Returns the stored parts as new tensors, from all peers' `pieces`. An unsplit weight has just one piece."""
        by_part = zip(*(piece.detach().chunk(len(self.parts)) for piece in pieces), strict=True)
        parts = [new_tensor(self.shape, pieces[0].dtype, pieces[0].device) for _ in self.parts]
        return [torch.cat(slices, self.split_axis or 0, out=part) for slices, part in zip(by_part, parts, strict=True)]


def weight_table(model: WorldActionModel) -> list[WeightInfo]:
    """Describes each parameter of `model`, which must not have been split yet."""
    table = []
    for name, parameter in model.named_parameters():
        plain_name = name.replace(".base_layer.", ".").replace(".default.", ".")  # This undoes peft's renaming.
        parts = _stored_names(plain_name)
        shape = (parameter.shape[0] // len(parts), *parameter.shape[1:])
        axis = next((axis for pattern, axis in SPLIT_AXIS.items() if re.search(pattern, plain_name)), None)
        table.append(WeightInfo(name, parts, shape, axis, frozen=not parameter.requires_grad))
    return table


def _stored_names(name: str) -> tuple[str, ...]:
    if name.startswith(("video.", "action.")):
        name = f"mixtures.{name}"
    for pattern, replacements in STORED_AS.items():
        if re.search(pattern, name):
            return tuple(re.sub(pattern, replacement, name) for replacement in replacements)
    return (name,)


def stored_shapes(table: list[WeightInfo]) -> Shapes:
    """Returns the shape of each stored tensor of the weights in `table`, by its stored name."""
    return {part: weight.shape for weight in table for part in weight.parts}


def load_weights(
    model: WorldActionModel, tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype, origin: str
) -> WorldActionModel:
    """Fills a model with stored weights and returns it. Memory peaks at little more than one copy.

    Args:
        model: A model on the meta device.
        tensors: The weights, by their stored names.
        device: Where the model will run.
        dtype: The type to which the weights are cast.
        origin: Where `tensors` come from, for the error message.

    Raises:
        UserError: The names or shapes of `tensors` are not the model's.
    """
    table = weight_table(model)
    check_shapes(stored_shapes(table), shapes_of(tensors), origin)
    # All memory is allocated first, since parts that are freed between the kept weights would fragment it.
    # `to_empty` would spend half a second on imports.
    empty = {name: new_tensor(value.shape, dtype, device) for name, value in model.named_parameters()}
    model.load_state_dict(empty, assign=True)
    destinations: dict[str, Tensor] = {}
    for weight in table:
        parts = empty[weight.name].chunk(len(weight.parts))
        destinations.update(zip(weight.parts, parts, strict=True))
    copy_tensors(tensors, destinations)
    return model
