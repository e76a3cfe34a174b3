"""The noise that a chunk starts from."""

import numpy as np
import torch
from torch import Tensor

from wamkit.configs.spec import HORIZON, LATENT_CHANNELS, LATENT_FRAMES, Inputs


class TorchSeed(int):
    """A seed whose noise is drawn as Fast-WAM's and Simple-WAM's evaluation draws it."""


def draw_noise(seed: int | None, inputs: Inputs, future: bool) -> tuple[Tensor, Tensor]:
    """That of the future [C, T - 1, H, W], with no frames unless `future`, and that of the actions [K, A]."""
    action_shape, frames = (HORIZON, inputs.action_dim), LATENT_FRAMES - 1 if future else 0
    if isinstance(seed, TorchSeed):
        # Each has a generator of its own, and the video's also draws the current frame, which is then replaced.
        shapes = (LATENT_CHANNELS, LATENT_FRAMES, *inputs.latent_size), action_shape
        video, action = (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for shape in shapes)
        return video[:, 1 : 1 + frames], action
    generator = np.random.Generator(np.random.SFC64(seed))
    action = torch.from_numpy(generator.standard_normal(action_shape, np.float32))
    video = torch.from_numpy(generator.standard_normal((LATENT_CHANNELS, frames, *inputs.latent_size), np.float32))
    return video, action
