"""Arithmetic that a sample needs, and how fast this device does it."""

import math
import time
from collections.abc import Callable

import torch
from torch import nn

from wamkit.configs.spec import HORIZON, LATENT_FRAMES, PATCH, ModelSpec
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.synthetic import PROMPT_TOKENS


def video_tokens(spec: ModelSpec) -> int:
    return LATENT_FRAMES * math.prod(spec.inputs.latent_size) // PATCH**2


def matrix_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.ndim == 2)


def kv_pass_parameters(spec: ModelSpec) -> int:
    """The weights that a video token meets when only its keys and values are wanted, which the last layer gives."""
    a, blocks = spec.architecture, WorldActionModel.on_meta(spec).video.blocks
    return matrix_parameters(blocks[:-1]) + 2 * a.width * a.heads * a.head_dim


def training_flops(spec: ModelSpec, draws: int = 1) -> int:
    """Of the layers' matrix products, forward and backward, for one sample with a prompt of 38 tokens."""
    model, rows = WorldActionModel.on_meta(spec), min(PROMPT_TOKENS, spec.inputs.text_len) + 1
    frame, fills = video_tokens(spec) // LATENT_FRAMES, spec.architecture.future != "noise"
    uses = [
        (matrix_parameters(model.video.blocks), frame * (LATENT_FRAMES - 1)),
        (kv_pass_parameters(spec), frame + fills * video_tokens(spec)),
        (matrix_parameters(model.action.blocks), HORIZON * draws),
        (matrix_parameters(model.video.readers) + matrix_parameters(model.action.readers), rows),
    ]
    return sum(6 * values * count for values, count in uses)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of one large matrix product."""
    size = 8192 if device.type == "cuda" else 512
    matrix = torch.linspace(-1, 1, size * size, device=device).to(dtype).view(size, size)
    return 2 * size**3 / _best_seconds(lambda: torch.nn.functional.linear(matrix, matrix), device)


def peak_bytes(device: torch.device) -> float:
    """The best rate of reading memory, of which there is more than any cache holds."""
    values = torch.ones(1 << (29 if device.type == "cuda" else 26), device=device)
    return values.nbytes / _best_seconds(values.sum, device)


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    best = math.inf
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        best = min(best, time.perf_counter() - start)
    return best


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
