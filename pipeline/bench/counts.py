"""Counts a training sample's arithmetic and memory, and the VAE's arithmetic, on the real model. It needs no GPU."""

import argparse
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.settings import Settings
from wamkit.configs.spec import WINDOW_FRAMES, ModelSpec
from wamkit.pipeline.bench.counting import Counter, saved_bytes, without_kernels
from wamkit.pipeline.bench.shapes import add_settings, read_settings, vae_flops
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.synthetic import synthetic_batch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    settings, spec = read_settings(args)
    size = settings.train.micro_batch or settings.train.max_micro_batch
    compiled, plain = (count_training(settings, spec, size, compiling) for compiling in (True, False))
    # Which operators a compiler fuses is decided with its kernels, so their number and traffic would mislead.
    del compiled["moved_gb_per_sample"], compiled["operators_per_step"]
    return {
        "what": "counted on fake tensors, with compiled blocks as on a GPU",
        "batch": size,
        **compiled,
        "uncompiled": plain,
        "vae_frame_tflop": _in(1e12, vae_flops(spec.inputs, 1)),
        "vae_window_tflop": _in(1e12, vae_flops(spec.inputs, WINDOW_FRAMES)),
    }


def count_training(settings: Settings, spec: ModelSpec, size: int, compiling: bool) -> dict[str, float]:
    """Model and loss, forward and backward. The CPU's attention keeps what a flash kernel does."""
    mode, loss = FakeTensorMode(allow_non_fake_inputs=True), FlowLoss(spec.architecture)
    batch, noise = tree_map(mode.from_tensor, synthetic_batch(spec, size, draws=settings.train.action_draws))
    model = WorldActionModel.on_meta(spec)
    model.video.recompute = model.action.recompute = settings.train.activation_checkpointing
    with mode:
        model._apply(lambda weight: torch.empty(weight.shape, dtype=DTYPES[settings.train.precision]))
    if compiling:
        torch.compiler.reset()
        compile_blocks(model, backend=without_kernels)
    with mode, Counter() as counter:
        total, kept = saved_bytes(lambda: loss(model, batch, noise).total.mean(), model.parameters())
        total.backward()
    return {
        "train_tflop_per_sample": _in(1e12, counter.flops / size),
        "saved_activation_gb_per_sample": _in(1e9, kept / size),
        "moved_gb_per_sample": _in(1e9, counter.moved / size),
        "operators_per_step": counter.operators,
    }


def _in(unit: float, count: float) -> float:
    return float(f"{count / unit:.4g}")
