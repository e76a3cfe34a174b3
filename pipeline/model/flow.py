"""Flow matching: noise levels, their loss weights, and each sample's noise. τ = 1 is pure noise."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from wamkit.configs.model import Architecture
from wamkit.pipeline.model.batch import Batch, Noise

Level = TypeVar("Level", float, Tensor)


def shifted(u: Level, shift: float) -> Level:
    return shift * u / (1 + (shift - 1) * u)


def sampling_times(steps: int, shift: float) -> list[float]:
    """τ from 1 down to 0, `steps` + 1 values."""
    return [shifted(1 - k / steps, shift) for k in range(steps + 1)]


class LossWeight:
    """w(τ): a bell around ½ that is 0 at both ends and has mean 1 over the τ drawn with this shift."""

    def __init__(self, shift: float) -> None:
        grid = shifted(torch.arange(1, 1001, dtype=torch.float64, device="cpu") / 1000, shift)
        self.mean = self._bell(grid).mean().item()

    def __call__(self, tau: Tensor) -> Tensor:
        return self._bell(tau) / self.mean

    @staticmethod
    def _bell(tau: Tensor) -> Tensor:
        # exp(−2(τ − ½)²) − exp(−½), in a form that keeps its digits near the ends.
        return math.exp(-0.5) * torch.expm1(2 * tau * (1 - tau))


def draw_noise(architecture: Architecture, batch: Batch, seed: int, numbers: Sequence[int], draws: int = 1) -> Noise:
    """The noise and τ of samples `numbers` of a run. Each depends on the seed and its number alone."""
    video = np.empty(batch.latents[:, :, 1:].shape, np.float32)
    action = np.empty((len(numbers), draws, *batch.actions.shape[1:]), np.float32)
    u_video, u_action, u_mix = np.empty(len(numbers)), np.empty((len(numbers), draws)), np.empty(len(numbers))
    for row, number in enumerate(numbers):
        generator = np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=(number,))))
        u_video[row], u_action[row, 0], u_mix[row] = generator.random(3)
        generator.standard_normal(dtype=np.float32, out=action[row, 0])
        generator.standard_normal(dtype=np.float32, out=video[row])
        # Further draws come last, so that their count changes nothing else.
        generator.random(out=u_action[row, 1:])
        generator.standard_normal(dtype=np.float32, out=action[row, 1:])
    tau_video = shifted(torch.from_numpy(u_video), architecture.video_shift)
    tau_video[torch.from_numpy(u_mix) < architecture.row.p] = 1
    tau_action = shifted(torch.from_numpy(u_action), architecture.action_shift)
    return Noise(torch.from_numpy(video), torch.from_numpy(action), tau_video.float(), tau_action.float())
