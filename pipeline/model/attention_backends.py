"""Chooses the kernels behind attention. All of them give the same result, up to rounding."""

import warnings
from functools import partial
from importlib import import_module
from typing import get_args

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.train import AttentionBackend
from wamkit.pipeline.model.attention import KeysValues, attend
from wamkit.pipeline.model.block import AttentionFunction, Block
from wamkit.pipeline.model.network import WorldActionModel

INSTALL_FLASH_ATTN = "pip install wheel && pip install --no-build-isolation --no-cache-dir 'flash-attn>=2.7,<3'"
KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
ALL_KERNELS = (*KERNELS.values(), SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)


def _attend_with(kernel: SDPBackend, queries: Tensor, kv: KeysValues) -> Tensor:
    # The choice holds for the whole process, so the other kernels stay allowed: another thread may be encoding text.
    others = [other for other in ALL_KERNELS if other != kernel]
    with sdpa_kernel([kernel, *others], set_priority=True):
        return attend(queries, kv)


def _attend_with_flash_attn(queries: Tensor, kv: KeysValues) -> Tensor:
    from flash_attn import flash_attn_func

    return flash_attn_func(queries, *kv).flatten(2)


BACKENDS: dict[AttentionBackend, AttentionFunction] = {
    "auto": attend,
    "cudnn": partial(_attend_with, KERNELS["cudnn"]),
    "flash": partial(_attend_with, KERNELS["flash"]),
    "flash-attn": _attend_with_flash_attn,
}


def require_attention(setting: str, backend: AttentionBackend) -> None:
    """Raises a UserError, which names `setting`, if `backend` is unknown or not installed. It needs no GPU."""
    if backend not in BACKENDS:
        raise UserError(f"{setting}={backend!r} is not one of {format_list(get_args(AttentionBackend))}")
    if backend == "flash-attn":
        try:
            # This is the compiled part. flash-attn-4 lacks it, and it fails if it was built for another torch.
            import_module("flash_attn_2_cuda")
            import_module("flash_attn")
        except ImportError as error:
            raise UserError(
                f"{setting}=flash-attn needs flash-attn 2, built for torch {torch.__version__} ({error}). "
                f"Use `flash`, which is PyTorch's copy of it, or remove any old build and run: "
                f"{INSTALL_FLASH_ATTN}"
            ) from None


def use_attention(model: WorldActionModel, setting: str, backend: AttentionBackend, device: torch.device) -> None:
    """Makes every block use `backend`. Raises a UserError, which names `setting`, if it cannot run on `device`."""
    require_attention(setting, backend)
    if backend != "auto":
        _probe_backend(model, f"{setting}={backend}", backend, device)
    for module in model.modules():
        if isinstance(module, Block):
            module.attend = BACKENDS[backend]


def _probe_backend(model: WorldActionModel, choice: str, backend: AttentionBackend, device: torch.device) -> None:
    """Runs `backend` once on a small input, so that a failure becomes a clear error that begins with `choice`."""
    if device.type != "cuda" or model.action.head.weight.dtype != torch.bfloat16:
        raise UserError(f"{choice} needs a GPU, and the precision bf16 or fp8; use auto")
    head_dim = model.architecture.head_dim
    x = torch.zeros(1, 8, 1, head_dim, dtype=torch.bfloat16, device=device)
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch lists every kernel that it did not use.
            if backend in KERNELS:
                with sdpa_kernel(KERNELS[backend]):
                    attend(x, KeysValues(x, x))
            else:
                BACKENDS[backend](x, KeysValues(x, x))
    except RuntimeError as error:
        gpu = torch.cuda.get_device_name(device)
        cause = str(error).splitlines()[0]
        raise UserError(f"{choice} does not run on {gpu} with heads of size {head_dim} ({cause}); use auto") from None
