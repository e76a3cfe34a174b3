"""The noise from which a chunk is sampled."""

import numpy as np
import torch
from torch import Tensor

from wamkit.configs.spec import LATENT_CHANNELS, Inputs


class TorchSeed(int):
    """A seed whose noise is drawn as Fast-WAM's and Simple-WAM's evaluation draws it."""


def draw_noise(seed: int | None, inputs: Inputs, future: bool) -> tuple[Tensor, Tensor]:
    """Returns the noise of the future video [C, T - 1, H, W] and of the actions [K, A].

    Args:
        seed: The noise depends on this alone. None gives new noise each time.
        inputs: The model's sizes.
        future: Whether the video's noise is needed. If not, it has no frames.
    """
    action_shape = (inputs.horizon, inputs.action_dim)
    frames = inputs.latent_frames - 1 if future else 0
    if isinstance(seed, TorchSeed):
        # Their code seeds a generator for each, and also draws the current frame, which it then replaces.
        video = _torch_noise(seed, (LATENT_CHANNELS, inputs.latent_frames, *inputs.latent_size))
        return video[:, 1 : 1 + frames], _torch_noise(seed, action_shape)
    generator = np.random.Generator(np.random.SFC64(seed))
    action = torch.from_numpy(generator.standard_normal(action_shape, np.float32))
    video = torch.from_numpy(generator.standard_normal((LATENT_CHANNELS, frames, *inputs.latent_size), np.float32))
    return video, action


def _torch_noise(seed: int, shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
