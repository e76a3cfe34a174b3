"""Models of a preset's size with random weights, for benchmarks that need no data."""

import argparse
import gc

import numpy as np
import torch

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings, parse_overrides
from wamkit.configs.settings import Settings, TrainSettings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.bench.encoders import RandomText, random_codec
from wamkit.pipeline.bench.measure import positive
from wamkit.pipeline.inference.fp8 import require_acting_fp8
from wamkit.pipeline.inference.policy import Observation, Policy
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.factory import build_model
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.runtime.plan import assumed_inputs


def add_settings(parser: argparse.ArgumentParser, default: str = "libero") -> None:
    parser.add_argument("--config", default=default, metavar="NAME|FILE", help=f"the sizes (default: {default})")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")


def add_batch(parser: argparse.ArgumentParser, default: int | None = None) -> None:
    meaning = f"samples at once (default: {default or 'the largest micro-batch that the settings allow'})"
    parser.add_argument("--batch", type=positive, default=default, metavar="N", help=meaning)


def read_settings(args: argparse.Namespace, *more: str) -> tuple[Settings, ModelSpec]:
    settings = load_settings(args.config, [*args.overrides, *more])
    return settings, ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))


def refuse_settings(args: argparse.Namespace, starts: tuple[str, ...], reason: str) -> None:
    """Those that a benchmark would drop, so that no figure stands under a setting that it was not taken with."""
    if dropped := [key for key in parse_overrides(args.overrides) if key.startswith(starts)]:
        raise UserError(f"{dropped[0]} would have no effect: {reason}")


def training_batch(asked: int | None, train: TrainSettings) -> int:
    return asked or train.micro_batch or min(train.max_micro_batch, train.global_batch)


def _filled(model: WorldActionModel, device: torch.device) -> WorldActionModel:
    """Every precision gets the same weights, so that results differ by their arithmetic alone."""
    # An earlier case's model must leave the device, and its compiled variants must not use up the limit on them.
    torch.compiler.reset()
    gc.collect()
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.to_empty(device=device).named_parameters():
        # A layer keeps the size of its input. Smaller weights would close the gates, and hide the blocks' errors.
        bound = (3 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.1
        values = torch.empty(weight.shape, device=device).uniform_(-bound, bound, generator=generator)
        is_scale = weight.ndim == 1 and name.endswith(".weight")
        weight.detach().copy_(values.add_(is_scale).bfloat16())
    return model


def random_training_model(settings: Settings, spec: ModelSpec, device: torch.device) -> WorldActionModel:
    model = _filled(build_model(settings, spec, device), device)
    if settings.compiles_on(device.type):
        compile_blocks(model)
    return model


def random_policy(settings: Settings, spec: ModelSpec, device: torch.device) -> Policy:
    """`train.precision`, `train.compile` and `train.attention` stand for a policy's own options."""
    if fp8 := settings.train.precision == "fp8":
        require_acting_fp8("train.precision=fp8", device)
    model = _filled(WorldActionModel.on_meta(spec).to(DTYPES[settings.train.weights]), device)
    video, text = random_codec(spec.inputs, device), RandomText(spec.inputs)
    compiled = settings.compiles_on(device.type)
    return Policy(spec, model, video, text, compile=compiled, fp8=fp8, attention=settings.train.attention)


def random_observation(spec: ModelSpec, number: int = 0) -> Observation:
    generator, inputs = np.random.default_rng(number), spec.inputs
    images = {tile.camera: generator.integers(0, 256, (tile.height, tile.width, 3), np.uint8) for tile in inputs.tiles}
    return Observation(images, generator.uniform(-1, 1, inputs.state_dim), f"open drawer {number}", number)
