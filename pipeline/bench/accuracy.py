"""Measures how far gradients and actions are from float32: in plain bf16, on the fast path, and in FP8."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.bench import shapes
from wamkit.pipeline.bench.measure import Figures, device_name, rounded, suggest_smaller_batch
from wamkit.pipeline.bench.step import synthetic_loss
from wamkit.pipeline.runtime.device import choose_device

# Each path's precision, and whether it is plain PyTorch: uncompiled, and without fused attention or TF32.
PATHS = {"plain_bf16": ("bf16", True), "fast_bf16": ("bf16", False), "fp8": ("fp8", False)}
PLAIN_SETTINGS = ("train.compile=false", "train.attention=auto")

_Computation = Callable[[Settings, ModelSpec, torch.device, int], list[Tensor]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this benchmark's options to `parser`."""
    shapes.add_settings(parser)
    shapes.add_batch(parser, 2)


def run(args: argparse.Namespace) -> Figures:
    """Returns each path's relative error in a batch's gradients and in a chunk's actions."""
    device = choose_device(shapes.read_settings(args)[0].launch.device)
    errors: dict[str, Figures] = {name: {} for name in PATHS}
    for kind, compute in {"gradients": _gradients, "actions": _actions}.items():
        reference = _compute_on_path(compute, args, device, "fp32", True)
        for name, path in PATHS.items():
            try:
                errors[name][kind] = _relative_error(_compute_on_path(compute, args, device, *path), reference)
            except UserError as error:  # Not every device has FP8.
                errors[name][kind] = f"not run: {error}"
    what = "relative error against float32, by norm, with random weights"
    return {"what": what, "device": device_name(device), **errors}


@suggest_smaller_batch
def _compute_on_path(
    compute: _Computation, args: argparse.Namespace, device: torch.device, precision: str, plain: bool
) -> list[Tensor]:
    overrides = PLAIN_SETTINGS if plain else ()
    settings, spec = shapes.read_settings(args, f"train.precision={precision}", *overrides)
    with ExitStack() as stack:
        if plain:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        return compute(settings, spec, device, args.batch)


def _gradients(settings: Settings, spec: ModelSpec, device: torch.device, size: int) -> list[Tensor]:
    model = shapes.random_training_model(settings, spec, device)
    synthetic_loss(model, spec, size, settings.train.action_draws)().backward()
    return [weight.grad.cpu() for weight in model.parameters() if weight.grad is not None]


def _actions(settings: Settings, spec: ModelSpec, device: torch.device, size: int) -> list[Tensor]:
    policy = shapes.random_policy(settings, spec, device)
    vae = getattr(policy.video, "vae", None)
    if settings.train.precision == "fp32" and vae:
        # A GPU runs the VAE in bf16, and the plain path would then share the reference's rounding.
        policy.video.dtype = vae.float().dtype
    return [torch.from_numpy(policy.act(*shapes.random_observation(spec, number))) for number in range(size)]


def _relative_error(results: list[Tensor], reference: list[Tensor]) -> float:
    squared_error = sum(float((ours - exact).square().sum()) for ours, exact in zip(results, reference, strict=True))
    squared_norm = sum(float(exact.square().sum()) for exact in reference)
    return rounded((squared_error / squared_norm) ** 0.5)
