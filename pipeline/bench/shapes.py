"""A model of a preset's size with random weights, for benchmarks that need no data."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.counts import synchronize
from wamkit.pipeline.device import choose_device
from wamkit.pipeline.estimate import assumed_inputs
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.network import WorldActionModel

WARM_UP = 3


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", default="libero", metavar="NAME|FILE", help="the sizes (default: libero)")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")


def read_settings(args: argparse.Namespace) -> tuple[Settings, ModelSpec]:
    settings = load_settings(args.config, args.overrides)
    return settings, ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))


def vae_flops(inputs: Any, frames: int) -> int:
    from unittest.mock import patch

    from diffusers import AutoencoderKLWan

    from wamkit.data_prep.encoders.wan import WanCodec
    from wamkit.pipeline.bench.counting import Counter

    geometry = {"z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
    with torch.device("meta"):
        vae = AutoencoderKLWan(base_dim=160, latents_mean=[0] * 48, latents_std=[1] * 48, **geometry)
    with patch.object(AutoencoderKLWan, "from_pretrained", return_value=vae):
        codec = WanCodec(__import__("pathlib").Path(), torch.device("meta"))
    with Counter() as counter:
        codec.encode(torch.empty(1, 3, frames, *inputs.image_size, dtype=torch.uint8, device="meta"))
    return counter.flops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", default="libero", metavar="NAME|FILE", help="the sizes (default: libero)")
    parser.add_argument("--repeats", type=int, default=10, metavar="N", help="timed runs (default: 10)")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")


def random_model(args: argparse.Namespace) -> tuple[Settings, ModelSpec, WorldActionModel, torch.device]:
    if args.repeats < 1:
        raise UserError("--repeats must be above 0")
    settings = load_settings(args.config, args.overrides)
    spec = ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))
    device = choose_device(settings.launch.device)
    model = WorldActionModel.on_meta(spec).to(DTYPES[settings.train.precision]).to_empty(device=device)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    if settings.compiles_on(device.type):
        compile_blocks(model)
    return settings, spec, model, device


def measure(work: Callable[[], object], device: torch.device, repeats: int) -> dict[str, Any]:
    seconds = []
    for _ in range(WARM_UP + repeats):
        start = time.perf_counter()
        work()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    timed, on_gpu = [1000 * value for value in seconds[WARM_UP:]], device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} threads",
        "first_call_s": round(seconds[0], 2),
        "ms": {"median": round(statistics.median(timed), 2), "min": round(min(timed), 2), "max": round(max(timed), 2)},
        "peak_memory_gb": round(torch.cuda.max_memory_allocated(device) / 1e9, 2) if on_gpu else None,
    }
