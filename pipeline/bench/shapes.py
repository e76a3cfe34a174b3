"""Builds models of a preset's size with random weights, for the benchmarks, which need no data."""

import argparse
import gc

import numpy as np
import torch

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.errors import UserError
from wamkit.configs.keys import parse_overrides
from wamkit.configs.load import load_settings
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.configs.train import TrainSettings
from wamkit.pipeline.bench.encoders import RandomText, random_codec
from wamkit.pipeline.bench.measure import positive
from wamkit.pipeline.inference.fp8 import require_acting_fp8
from wamkit.pipeline.inference.policy import Observation, Policy
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.factory import build_model
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.runtime.plan import assumed_inputs


def add_settings(parser: argparse.ArgumentParser, default: str = "libero") -> None:
    """Adds `--config` and `key=value` overrides to `parser`."""
    parser.add_argument("--config", default=default, metavar="NAME|FILE", help=f"the sizes (default: {default})")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")


def add_batch(parser: argparse.ArgumentParser, default: int | None = None) -> None:
    """Adds the `--batch` option to `parser`."""
    meaning = f"samples at once (default: {default or 'the largest micro-batch that the settings allow'})"
    parser.add_argument("--batch", type=positive, default=default, metavar="N", help=meaning)


def read_settings(args: argparse.Namespace, *overrides: str) -> tuple[Settings, ModelSpec]:
    """Returns the settings in `args` with further `overrides`, and the description of a model of those sizes."""
    settings = load_settings(args.config, [*args.overrides, *overrides])
    for key in ("train.objective", "train.objective_args", "train.callbacks"):
        if key in settings.chosen_keys:
            raise UserError(f"{key} would have no effect: benchmarks run the default objective alone")
    return settings, ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))


def refuse_settings(args: argparse.Namespace, prefixes: tuple[str, ...], reason: str) -> None:
    """Refuses overrides that begin with `prefixes`, so that no figure stands under a setting that had no effect."""
    if dropped := [key for key in parse_overrides(args.overrides) if key.startswith(prefixes)]:
        raise UserError(f"{dropped[0]} would have no effect: {reason}")


def training_batch(requested: int | None, train: TrainSettings) -> int:
    """Returns the `requested` batch size, or else the largest micro-batch that `train` allows."""
    return requested or train.micro_batch or min(train.max_micro_batch, train.global_batch)


def _with_random_weights(model: WorldActionModel, device: torch.device) -> WorldActionModel:
    """Fills `model` with the same weights in every precision, so that results differ by their arithmetic alone."""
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
    """Returns a model with random weights, set up and compiled as training would."""
    model = _with_random_weights(build_model(settings, spec, device), device)
    if settings.compiles_on(device.type):
        compile_blocks(model)
    return model


def random_policy(settings: Settings, spec: ModelSpec, device: torch.device) -> Policy:
    """Returns a random policy, whose options are `train.precision`, `train.compile` and `train.attention`."""
    fp8 = settings.train.precision == "fp8"
    if fp8:
        require_acting_fp8("train.precision=fp8", device)
    model = _with_random_weights(WorldActionModel.on_meta(spec).to(DTYPES[settings.train.weights]), device)
    video = random_codec(spec.inputs, device)
    text = RandomText(spec.inputs)
    compiled = settings.compiles_on(device.type)
    return Policy(spec, model, video, text, compile=compiled, fp8=fp8, attention=settings.train.attention)


def random_observation(spec: ModelSpec, number: int = 0) -> Observation:
    """Returns a random observation for the model of `spec`. Each `number` has its own instruction and seed."""
    generator = np.random.default_rng(number)
    inputs = spec.inputs
    images = {tile.camera: generator.integers(0, 256, (tile.height, tile.width, 3), np.uint8) for tile in inputs.tiles}
    return Observation(images, generator.uniform(-1, 1, inputs.state_dim), f"open drawer {number}", number)
