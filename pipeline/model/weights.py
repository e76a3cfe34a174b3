"""The table beside the model: under which names each weight is stored, and how tensor parallelism splits it.

Everything stored uses the released checkpoints' names and shapes, whatever the model fuses.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from wamkit.checkpoints.tensors import Shapes, check_shapes, shapes_of
from wamkit.pipeline.model.network import WorldActionModel

# A fused weight is its stored parts, stacked along the first axis.
STORED_AS = {
    r"blocks\.(\d+)\.self_attn\.qkv(?!\.lora_A)": [rf"blocks.\1.self_attn.{part}" for part in "qkv"],
    r"readers\.(\d+)\.kv(?!\.lora_A)": [rf"blocks.\1.cross_attn.{part}" for part in "kv"],
    r"readers\.(\d+)\.norm_k": [r"blocks.\1.cross_attn.norm_k"],
}
# The axis along which each stored part is cut. The other weights are whole on every rank.
SPLIT_AXIS = {
    r"(\.qkv|\.kv|\.q|\.norm_q|\.norm_k|\.ffn\.0)\.(weight|bias)$": 0,
    r"(\.o|\.ffn\.2)\.weight$": 1,
}


class WeightInfo(NamedTuple):
    name: str  # in the model
    parts: tuple[str, ...]  # in a checkpoint
    shape: tuple[int, ...]  # of each part, whole
    split_axis: int | None
    frozen: bool  # under LoRA

    def from_parts(self, parts: list[Tensor], rank: int, ranks: int) -> Tensor:
        """What tensor-parallel rank `rank` of `ranks` holds of this weight."""
        if self.split_axis is not None:
            parts = [part.chunk(ranks, self.split_axis)[rank] for part in parts]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def to_parts(self, pieces: list[Tensor]) -> list[Tensor]:
        """The stored parts, as new tensors, from every tensor-parallel rank's piece (one, if it is not split)."""
        by_part = zip(*(piece.chunk(len(self.parts)) for piece in pieces), strict=True)
        return [torch.cat(cuts, self.split_axis or 0) for cuts in by_part]


def weight_table(model: WorldActionModel) -> list[WeightInfo]:
    """Of a model that has not been split yet."""
    table = []
    for name, parameter in model.named_parameters():
        plain = name.replace(".base_layer.", ".").replace(".default.", ".")  # as peft renames them
        stored = f"mixtures.{plain}" if name.startswith(("video.", "action.")) else plain
        fused = ([re.sub(key, p, stored) for p in parts] for key, parts in STORED_AS.items() if re.search(key, plain))
        parts = tuple(next(fused, [stored]))
        axis = next((axis for key, axis in SPLIT_AXIS.items() if re.search(key, plain)), None)
        shape = (parameter.shape[0] // len(parts), *parameter.shape[1:])
        table.append(WeightInfo(name, parts, shape, axis, frozen=not parameter.requires_grad))
    return table


def stored_shapes(table: list[WeightInfo]) -> Shapes:
    return {part: weight.shape for weight in table for part in weight.parts}


def load_weights(
    model: WorldActionModel, tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype, origin: str
) -> WorldActionModel:
    """Fills a model on the meta device, one tensor at a time, so that memory peaks at one copy of the weights."""
    table = weight_table(model)
    check_shapes(stored_shapes(table), shapes_of(tensors), origin)
    # All memory is taken first: parts that were freed between kept weights would fragment it.
    model.to(dtype).to_empty(device=device)
    for weight in table:
        places = model.get_parameter(weight.name).detach().chunk(len(weight.parts))
        for part, place in zip(weight.parts, places, strict=True):
            place.copy_(tensors[part])
    return model
