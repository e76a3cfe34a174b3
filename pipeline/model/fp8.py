"""FP8 matrix products, through torchao. Weights keep their names and their type."""

from importlib.util import find_spec

import torch

from wamkit.configs.errors import UserError
from wamkit.pipeline.model.network import WorldActionModel


def require_fp8(setting: str, device: torch.device | None) -> None:
    """Raises a UserError, which names `setting`, if torchao is missing or `device` is a GPU without FP8 units."""
    if not find_spec("torchao"):
        raise UserError(f"{setting} needs torchao; in a clone, run: pip install '.[fp8]'")
    if device and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device)
        raise UserError(f"{setting} needs a GPU with FP8 units (Ada, Hopper or later), which {name} is not; use bf16")


def train_in_fp8(model: WorldActionModel, device: torch.device | None) -> None:
    """Makes the video blocks multiply in FP8, forward and backward, with one scale for each tensor.

    If `device` is a CPU, the rounding is emulated.
    """
    require_fp8("train.precision=fp8", device)
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # A weight's gradient sums over the batch's tokens, and the kernels need their number padded to a multiple of 16.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=device is not None and device.type == "cpu")
    convert_to_float8_training(model.video.blocks, config=config)
