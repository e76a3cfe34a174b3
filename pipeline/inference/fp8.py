"""FP8 for acting, from torchao: the blocks' weights are stored in FP8, and their inputs are cast as they come."""

import torch
from torch import nn

from wamkit.configs.errors import UserError
from wamkit.pipeline.model.fp8 import require_fp8
from wamkit.pipeline.model.network import WorldActionModel

ALIGNMENT = 16  # of both sides of a weight, for the FP8 kernels


def require_acting_fp8(setting: str, device: torch.device) -> None:
    if device.type != "cuda":
        raise UserError(f"{setting} needs a GPU with FP8 units (Ada, Hopper or later) to act; use fp32 on a CPU")
    require_fp8(setting, device)


def quantize(model: WorldActionModel) -> None:
    """Of a bf16 model. Embeddings, heads and the context's keys and values stay in bf16."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    experts = nn.ModuleList([model.video.blocks, model.action.blocks])
    # torchao would leave such a layer in bf16 without a word.
    sides = {side for layer in experts.modules() if isinstance(layer, nn.Linear) for side in layer.weight.shape}
    if odd := sorted(side for side in sides if side % ALIGNMENT):
        raise UserError(f"precision=fp8 needs widths that {ALIGNMENT} divides, and this model has {odd[0]}; use bf16")
    # A scale for each token, since one for the whole batch would make a robot's actions depend on the others' inputs.
    # The lower bound keeps a row of zeros from giving 0 / 0.
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), activation_value_lb=1e-12, set_inductor_config=False
    )
    quantize_(experts, config)
