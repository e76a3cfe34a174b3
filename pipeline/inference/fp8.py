"""FP8 for acting, through torchao. The blocks' weights are stored in FP8, and their inputs are cast in each call."""

import torch
from torch import nn

from wamkit.configs.errors import UserError
from wamkit.pipeline.model.fp8 import require_fp8
from wamkit.pipeline.model.network import WorldActionModel

ALIGNMENT = 16  # The FP8 kernels need both sides of a weight to be multiples of this.


def require_acting_fp8(setting: str, device: torch.device) -> None:
    """Raises a `UserError` that names `setting`, unless `device` can act in FP8."""
    if device.type != "cuda":
        raise UserError(f"{setting} needs a GPU with FP8 units (Ada, Hopper or later) to act; use fp32 on a CPU")
    require_fp8(setting, device)


def quantize(model: WorldActionModel) -> None:
    """Quantizes the blocks of a bf16 `model` in place. The embeddings, heads and context projections stay in bf16."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    experts = nn.ModuleList([model.video.blocks, model.action.blocks])
    linears = [layer for layer in experts.modules() if isinstance(layer, nn.Linear)]
    sides = {side for layer in linears for side in layer.weight.shape}
    # torchao would silently leave a layer of another width in bf16.
    if odd := sorted(side for side in sides if side % ALIGNMENT):
        raise UserError(f"precision=fp8 needs widths that {ALIGNMENT} divides, and this model has {odd[0]}; use bf16")
    # Each token has its own scale, since one for the batch would make a robot's actions depend on the others' inputs.
    # The lower bound keeps a row of zeros from giving 0 / 0.
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), activation_value_lb=1e-12, set_inductor_config=False
    )
    quantize_(experts, config)
