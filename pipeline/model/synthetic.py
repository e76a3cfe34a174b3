"""Made-up inputs of the right shapes, for warming up and for benchmarks."""

import torch

from wamkit.configs.spec import LATENT_CHANNELS, ModelSpec
from wamkit.pipeline.model.batch import Batch, Conditions, Noise, pack_text
from wamkit.pipeline.model.end_layers import value_masks
from wamkit.pipeline.model.flow import draw_noise

PROMPT_TOKENS = 38  # The prompt around a LIBERO instruction is about this long.


def synthetic_batch(
    spec: ModelSpec, size: int, seed: int = 0, tokens: int = PROMPT_TOKENS, draws: int = 1
) -> tuple[Batch, Noise]:
    """Returns a random batch and its noise. Each sample has an instruction of its own, which is the costliest case.

    Args:
        spec: Gives the shapes. If it has several robots, the samples take them in turn.
        size: The number of samples.
        seed: Decides all values.
        tokens: The length of each prompt.
        draws: The number of action noises for each sample.
    """
    inputs = spec.inputs
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(size, *shape, generator=generator)

    text = pack_text(normal(min(tokens, inputs.text_len), inputs.text_dim).unbind(), range(size), inputs.text_len)
    robots = [robot.inputs for robot in spec.robots] or [inputs]
    robot = (seed + torch.arange(size)) % len(robots)
    action_value_mask = value_masks(tuple(each.action_dim for each in robots), robot.device)[robot]
    state_value_mask = value_masks(tuple(each.state_dim for each in robots), robot.device)[robot]
    batch = Batch(
        latents=normal(LATENT_CHANNELS, inputs.latent_frames, *inputs.latent_size),
        frame_is_pad=torch.zeros(size, inputs.video_frames, dtype=torch.bool),
        visible=torch.ones(size, *inputs.latent_size, dtype=torch.bool),
        actions=normal(inputs.horizon, inputs.action_dim) * action_value_mask[:, None],
        action_is_pad=torch.zeros(size, inputs.horizon, dtype=torch.bool),
        has_actions=action_value_mask.any(1),
        action_value_mask=action_value_mask,
        conditions=Conditions(*text, normal(inputs.state_dim) * state_value_mask, state_value_mask.any(1), robot),
    )
    return batch, draw_noise(spec.architecture, batch, seed, range(size), draws)
