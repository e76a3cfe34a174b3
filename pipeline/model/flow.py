"""Flow matching: noise levels, their loss weights, and each sample's noise.

Data x at the noise level τ is (1 − τ)·x + τ·noise, so τ = 0 is clean and τ = 1 is pure noise.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from wamkit.configs.model import Architecture
from wamkit.pipeline.model.batch import Batch, Noise


def shift_tau[Level: (float, Tensor)](u: Level, shift: float) -> Level:
    """Maps `u` in [0, 1] to a noise level τ in [0, 1]. A `shift` above 1 moves τ toward pure noise."""
    return shift * u / (1 + (shift - 1) * u)


def sampling_times(steps: int, shift: float) -> list[float]:
    """Returns the `steps` + 1 noise levels that the sampler visits, from 1 down to 0."""
    return [shift_tau(1 - k / steps, shift) for k in range(steps + 1)]


class LossWeight:
    """w(τ), the weight of a sample's loss. It is a bell around τ = ½ that is 0 at both ends.

    Args:
        shift: The shift with which τ is drawn. The weight's mean over those τ is 1.
    """

    def __init__(self, shift: float) -> None:
        taus = shift_tau(torch.arange(1, 1001, dtype=torch.float64, device="cpu") / 1000, shift)
        self._mean = self._bell(taus).mean().item()

    def __call__(self, tau: Tensor) -> Tensor:
        """Returns the weight of each `tau`."""
        return self._bell(tau) / self._mean

    @staticmethod
    def _bell(tau: Tensor) -> Tensor:
        # This is exp(−2(τ − ½)²) − exp(−½), in a form that keeps its digits near the ends.
        return math.exp(-0.5) * torch.expm1(2 * tau * (1 - tau))


def draw_noise(architecture: Architecture, batch: Batch, seed: int, numbers: Sequence[int], draws: int = 1) -> Noise:
    """Draws the noise, τ and prefixes of a batch, on the CPU. A sample's depend only on the seed and its number.

    Args:
        architecture: Gives each expert's shift, the probability of τ-mixing, and the longest prefix.
        batch: Gives the shapes. The action values that a sample's robot lacks get no noise.
        seed: The run's seed.
        numbers: Each sample's number in the run.
        draws: M, the number of action noises for each sample.
    """
    size = len(numbers)
    video = np.empty(batch.latents[:, :, 1:].shape, np.float32)
    action = np.empty((size, draws, *batch.actions.shape[1:]), np.float32)
    u_video = np.empty(size)
    u_action = np.empty((size, draws))
    u_mixing = np.empty(size)
    for row, number in enumerate(numbers):
        generator = _generator(seed, number)
        u_video[row], u_action[row, 0], u_mixing[row] = generator.random(3)
        generator.standard_normal(dtype=np.float32, out=action[row, 0])
        generator.standard_normal(dtype=np.float32, out=video[row])
        # Further action draws come last, so that their number changes nothing else.
        generator.random(out=u_action[row, 1:])
        generator.standard_normal(dtype=np.float32, out=action[row, 1:])
    np.copyto(action, 0, where=~batch.action_value_mask.numpy()[:, None, None])
    tau_video = shift_tau(torch.from_numpy(u_video), architecture.video_shift)
    # τ-mixing makes the future of some samples pure noise, which is what Simple-WAM's actions see when it acts.
    tau_video[torch.from_numpy(u_mixing) < architecture.row.p] = 1
    tau_action = shift_tau(torch.from_numpy(u_action), architecture.action_shift)
    is_prefix = None
    if architecture.max_delay:
        # The delays have a generator of their own, so that they change no other draw, and no setting changes them.
        delays = [_generator(seed, number, 0).integers(architecture.max_delay + 1) for number in numbers]
        is_prefix = prefix_mask(delays, batch.actions.shape[1])
    return Noise(torch.from_numpy(video), torch.from_numpy(action), tau_video.float(), tau_action.float(), is_prefix)


def prefix_mask(delays: ArrayLike, horizon: int) -> Tensor:
    """Returns which of each sample's `horizon` actions [B, K] come before its delay [B], on the CPU."""
    return torch.from_numpy(np.arange(horizon) < np.asarray(delays)[:, None])


def _generator(seed: int, *key: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=key)))
