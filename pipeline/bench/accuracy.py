"""How far a batch's gradients and a chunk's actions are from float32: in plain bf16, on the fast path, and in FP8."""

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
from wamkit.pipeline.bench.measure import Figures, device_name, fitting, rounded
from wamkit.pipeline.bench.step import synthetic_loss
from wamkit.pipeline.runtime.device import choose_device

PATHS = {"plain_bf16": ("bf16", True), "fast_bf16": ("bf16", False), "fp8": ("fp8", False)}
PLAIN = ("train.compile=false", "train.attention=auto")

Work = Callable[[Settings, ModelSpec, torch.device, int], list[Tensor]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes.add_settings(parser)
    shapes.add_batch(parser, 2)


def run(args: argparse.Namespace) -> Figures:
    device = choose_device(shapes.read_settings(args)[0].launch.device)
    errors: dict[str, Figures] = {name: {} for name in PATHS}
    for kind, work in {"gradients": _gradients, "actions": _actions}.items():
        exact = _on_path(work, args, device, "fp32", True)
        for name, path in PATHS.items():
            try:
                errors[name][kind] = _distance(_on_path(work, args, device, *path), exact)
            except UserError as error:  # Not every device has FP8.
                errors[name][kind] = f"not run: {error}"
    return {
        "what": "relative error against float32, by norm, with random weights",
        "device": device_name(device),
    } | errors


@fitting
def _on_path(work: Work, args: argparse.Namespace, device: torch.device, precision: str, plain: bool) -> list[Tensor]:
    settings, spec = shapes.read_settings(args, f"train.precision={precision}", *(PLAIN if plain else ()))
    with ExitStack() as stack:
        if plain:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        return work(settings, spec, device, args.batch)


def _gradients(settings: Settings, spec: ModelSpec, device: torch.device, size: int) -> list[Tensor]:
    model = shapes.random_training_model(settings, spec, device)
    synthetic_loss(model, spec, size, settings.train.action_draws)().backward()
    return [weight.grad.cpu() for weight in model.parameters() if weight.grad is not None]


def _actions(settings: Settings, spec: ModelSpec, device: torch.device, size: int) -> list[Tensor]:
    policy = shapes.random_policy(settings, spec, device)
    if settings.train.precision == "fp32" and (vae := getattr(policy.video, "vae", None)):
        # A GPU runs it in bf16, and the plain path would then share the reference's rounding.
        policy.video.dtype = vae.float().dtype
    return [torch.from_numpy(policy.act(*shapes.random_observation(spec, number))) for number in range(size)]


def _distance(found: list[Tensor], exact: list[Tensor]) -> float:
    errors = sum(float((ours - wanted).square().sum()) for ours, wanted in zip(found, exact, strict=True))
    return rounded((errors / sum(float(wanted.square().sum()) for wanted in exact)) ** 0.5)
