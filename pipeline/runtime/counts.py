"""Counts the arithmetic that a sample needs, and measures how fast this device can do it."""

import math
import time
from collections.abc import Callable

import torch
from torch import nn

from wamkit.configs.settings import Settings
from wamkit.configs.spec import PATCH, ModelSpec
from wamkit.pipeline.model.consistency import ConsistencyLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.synthetic import PROMPT_TOKENS
from wamkit.pipeline.training.extensions import load_objective


def video_tokens(spec: ModelSpec) -> int:
    """Returns the number of video tokens in a sample, the current frame's included."""
    return spec.inputs.latent_frames * math.prod(spec.inputs.latent_size) // PATCH**2


def matrix_parameters(module: nn.Module) -> int:
    """Returns the number of parameters in the weight matrices of `module`."""
    return sum(weight.numel() for weight in module.parameters() if weight.ndim == 2)


def kv_pass_parameters(spec: ModelSpec) -> int:
    """Returns how many matrix parameters a video token meets if the last layer only gives its keys and values."""
    architecture = spec.architecture
    earlier_blocks = WorldActionModel.on_meta(spec).video.blocks[:-1]
    return matrix_parameters(earlier_blocks) + 2 * architecture.width * architecture.heads * architecture.head_dim


def training_flops(spec: ModelSpec, draws: int = 1, freeze_video: bool = False) -> int:
    """Returns the FLOPs of the layers' matrix products, forward and backward, for a sample with `draws` action noises.

    The prompt is taken to have 38 tokens. With `freeze_video`, the video expert has no backward pass.
    """
    model = WorldActionModel.on_meta(spec)
    context_rows = min(PROMPT_TOKENS, spec.inputs.text_len) + 1
    frame_tokens = video_tokens(spec) // spec.inputs.latent_frames
    kv_only_tokens = frame_tokens
    if spec.architecture.future != "noise":  # These ablations make a second pass, only for its keys and values.
        kv_only_tokens += video_tokens(spec)
    video = matrix_parameters(model.video.blocks) * frame_tokens * (spec.inputs.latent_frames - 1)
    video += kv_pass_parameters(spec) * kv_only_tokens
    video += matrix_parameters(model.video.readers) * context_rows
    action = 0
    if model.has_actions:
        action = matrix_parameters(model.action.blocks) * spec.inputs.horizon * draws
        action += matrix_parameters(model.action.readers) * context_rows
    # A parameter costs each token 2 FLOPs in the forward pass, and 4 in the backward pass.
    return (2 if freeze_video else 6) * video + 6 * action


def run_flops(spec: ModelSpec, settings: Settings) -> int:
    """Returns the FLOPs of one sample in a run with those `settings`, counted as `training_flops` counts them."""
    draws = settings.train.action_draws
    if not settings.distills:
        return training_flops(spec, draws, settings.model.freeze_video)
    loss = load_objective(settings)
    assert isinstance(loss, ConsistencyLoss)
    model = WorldActionModel.on_meta(spec)
    tokens = video_tokens(spec) if model.sees_future else video_tokens(spec) // spec.inputs.latent_frames
    context_rows = min(PROMPT_TOKENS, spec.inputs.text_len) + 1
    readers = sum(matrix_parameters(expert.readers) for expert in model.experts)
    # The average makes one pass, and the student one with a backward pass, which counts as three.
    action_tokens = (loss.teacher_steps + 4) * draws * spec.inputs.horizon
    action = matrix_parameters(model.action.blocks) * action_tokens
    return 2 * (kv_pass_parameters(spec) * tokens + readers * context_rows + action)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measures the FLOP/s of one large matrix product in `dtype`, as the best of five."""
    size = 8192 if device.type == "cuda" else 512
    matrix = torch.linspace(-1, 1, size * size, device=device).to(dtype).view(size, size)
    return 2 * size**3 / _best_seconds(lambda: torch.nn.functional.linear(matrix, matrix), device)


def peak_bytes(device: torch.device) -> float:
    """Measures the bytes a second at which `device` reads more memory than any cache holds, as the best of five."""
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
    """Waits until `device` has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
