"""Compiles the fused kernels for GPUs that need not be here, at the full model's sizes, and prints their shared memory.

Usage: fused_targets.py [80 89 90]. The real sampler runs on the meta device, and each launch only compiles.
"""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from wamkit.configs.model import Architecture
from wamkit.configs.spec import LATENT_CHANNELS
from wamkit.pipeline.inference.action_sampler import ActionSampler, PolicyInputs
from wamkit.pipeline.model.fused import attention, linear, norm, overlap, quantize
from wamkit.pipeline.model.network import WorldActionModel

SHARED_LIMIT = 99 * 1024  # of sm_86, sm_89 and sm_120; sm_80 compiles as sm_86 does
LATENTS, HORIZON, TEXT_LEN, TEXT_DIM, ACTION_DIM = (3, 14, 28), 32, 128, 4096, 7


def act(batch, fp8, **architecture):
    """Samples one chunk on fused layers. Two layers and two steps launch every kernel that more would."""
    architecture = Architecture(layers=2, action_steps=2, **architecture)
    with torch.device("meta"), torch.no_grad():
        model = WorldActionModel(architecture, TEXT_DIM, [ACTION_DIM], [0], LATENTS).bfloat16()
        for name, weight in model.named_parameters():
            if fp8 and ".blocks." in name and weight.ndim == 2:  # torchao's layout
                weight.qdata, weight.scale = weight.to(quantize.FP8), torch.empty(len(weight), 1)
        sampler = ActionSampler(model, LATENTS, HORIZON, TEXT_LEN)
        sampler.use_fused_layers(batch, video=True, action=True)
        frames, noise = torch.empty(batch, LATENT_CHANNELS, *LATENTS).split([1, LATENTS[0] - 1], 2)
        inputs = PolicyInputs(frames, torch.empty(batch, 0), noise, torch.empty(batch, HORIZON, ACTION_DIM))
        if architecture.max_delay:
            inputs = inputs._replace(is_prefix=torch.empty(batch, HORIZON, dtype=torch.bool))
        for imagine in (False, True):  # Imagining adds the video passes of `explicit`.
            sampler(inputs, sampler.empty_context(batch), imagine)


def compile_all(sm, batches=(1, 4), **architecture):
    """Returns the kernels that acting launches on a GPU of capability `sm`, each with its constants as text."""
    kernels = {}
    real_run = JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = real_run(function, *args, grid=grid, warmup=True, **options)
        constants = [f"{p.name}={arg}" for p, arg in zip(function.params, args, strict=False) if p.is_constexpr]
        is_fp8 = any(getattr(arg, "dtype", None) == quantize.FP8 for arg in args)
        kernels[kernel] = " ".join(["fp8"] * is_fp8 + constants)

    gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{sm}",  # Triton keeps its target and its kernels by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
    )
    with patch.object(torch.cuda, "get_device_capability", return_value=divmod(sm, 10)):
        options = overlap.launch_options(torch.device("cuda"))
    with (
        patch.object(driver, "_active", gpu),
        patch.object(JITFunction, "run", compile_only),
        patch.object(attention, "launch_options", return_value=options),
        patch.object(linear, "launch_options", return_value=options),
        patch.object(norm, "launch_options", return_value=options),
        patch.object(quantize, "launch_options", return_value=options),
    ):
        for fp8 in (False, True) if sm >= 89 else (False,):
            for batch in batches:  # 1 takes `FewRowLayers`, and 4 does not.
                act(batch, fp8, **architecture)
        act(1, False, **architecture | {"max_delay": 8})  # This adds only variants of two kernels.
    return kernels


if __name__ == "__main__":
    too_large = 0
    for sm in map(int, sys.argv[1:] or (80, 89, 90)):
        for kernel, constants in compile_all(sm).items():  # A kernel that does not compile raises.
            shared = kernel.metadata.shared
            too_large += sm // 10 in (8, 12) and shared > SHARED_LIMIT
            print(f"Triton {triton.__version__} sm_{sm} {shared / 1024:6.1f} KB {kernel.name} {constants}", flush=True)
    sys.exit(f"{too_large} kernels need more shared memory than sm_86 and sm_89 have" if too_large else 0)
