"""Counts a training sample's arithmetic and memory, and the VAE's arithmetic, on the real model. It needs no GPU."""

import argparse

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.bench.counting import WorkCounter, saved_bytes
from wamkit.pipeline.bench.encoders import vae_flops
from wamkit.pipeline.bench.measure import Figures, rounded
from wamkit.pipeline.bench.shapes import add_batch, add_settings, read_settings, refuse_settings, training_batch
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.factory import build_model
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.synthetic import synthetic_batch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this benchmark's options to `parser`."""
    add_settings(parser)
    add_batch(parser)


def run(args: argparse.Namespace) -> Figures:
    """Returns the counts of a training sample, compiled and uncompiled, and of the VAE."""
    settings, spec = read_settings(args)
    refuse_settings(args, ("train.attention",), "attention is not counted; time it with `wam bench step`")
    size = training_batch(args.batch, settings.train)
    compiled = count_training(settings, spec, size, compiling=True)
    plain = count_training(settings, spec, size, compiling=False)
    return {
        "what": "counted on fake tensors, with compiled blocks as on a GPU",
        "batch": size,
        **compiled,
        "uncompiled": plain,
        "vae_frame_tflop": rounded(vae_flops(spec.inputs, 1) / 1e12),
        "vae_window_tflop": rounded(vae_flops(spec.inputs, spec.inputs.video_frames) / 1e12),
    }


def count_training(settings: Settings, spec: ModelSpec, size: int, compiling: bool) -> dict[str, float]:
    """Counts the forward and backward passes of model and loss on `size` samples, with compiled blocks if `compiling`.

    It runs on fake CPU tensors, where attention keeps the same tensors as a flash kernel does.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    counter = WorkCounter()
    loss = FlowLoss(spec.architecture)
    real = synthetic_batch(spec, size, draws=settings.train.action_draws)
    batch, noise = tree_map_only(torch.Tensor, mode.from_tensor, real)
    model = build_model(settings, spec, None)
    with mode:
        model._apply(lambda weight: torch.empty(weight.shape, dtype=weight.dtype))
    if compiling:
        torch.compiler.reset()
        compile_blocks(model, backend=counter.backend)
    with mode, counter:
        total, kept = saved_bytes(lambda: loss(model, batch, noise)["total"].mean(), model.parameters())
        total.backward()
    return {
        "train_tflop_per_sample": rounded(counter.flops / size / 1e12),
        "saved_activation_gb_per_sample": rounded(kept / size / 1e9),
        "moved_gb_per_sample": rounded(counter.moved / size / 1e9),
        "operators_per_step": counter.operators,
    }
