"""The blocks' weights in the order in which a CPU's bf16 units read them.

oneDNN would otherwise reorder a weight for each product, which with a chunk's few rows takes a third of its time.
"""

import torch
from torch import Tensor, nn

from wamkit.configs.spec import HORIZON
from wamkit.pipeline.model import linear
from wamkit.pipeline.model.network import WorldActionModel


class Packed(nn.Module):
    """The two operators are those that PyTorch's compiler uses for frozen weights."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(torch.ops.mkldnn._reorder_linear_weight(layer.weight, HORIZON)), layer.bias

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")


def pack(model: WorldActionModel) -> None:
    """Leaves a model as it is, unless it is in bf16 on such a CPU."""
    weight = model.action.head.weight
    if linear.CPU_MULTIPLIES_BF16 and weight.is_cpu and weight.dtype == torch.bfloat16:
        for block in (*model.video.blocks, *model.action.blocks):
            for name, layer in list(block.named_modules()):
                if isinstance(layer, nn.Linear):
                    block.set_submodule(name, Packed(layer))
