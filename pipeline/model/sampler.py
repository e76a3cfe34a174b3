"""The one sampler of all paradigms."""

from typing import NamedTuple

import torch
from torch import Tensor

from wamkit.pipeline.model.batch import Conditions
from wamkit.pipeline.model.flow import sampling_times
from wamkit.pipeline.model.network import WorldActionModel


class Sample(NamedTuple):
    actions: Tensor  # [B, K, A], normalised
    latents: Tensor | None  # [B, C, T, H, W]: the current frame and the imagined future, if asked for


@torch.no_grad()
def sample(
    model: WorldActionModel,
    current: Tensor,
    conditions: Conditions,
    video_noise: Tensor,
    action_noise: Tensor,
    imagine: bool = False,
) -> Sample:
    """Euler steps from the noise, given the `current` frame [B, C, 1, H, W].

    The video expert runs during the first `video_steps` steps; later steps reuse its last keys and values.
    `imagine` goes on to denoise the whole future, which leaves the actions as they are.
    """
    a = model.architecture
    video_steps = a.row.video_steps
    video_times = sampling_times(a.action_steps, a.video_shift)
    action_times = sampling_times(a.action_steps, a.action_shift)
    context = model.context(conditions)
    video_context, action_context = list(model.video.read(context)), list(model.action.read(context))

    latents, actions = current.float(), action_noise[:, None]
    if model.sees_future or imagine:
        latents = torch.cat([latents, video_noise], 2)
    frames = latents.shape[2]
    if a.future != "noise":
        seen, video_steps = model.read_filled(latents, video_context), 0
    for step in range(a.action_steps):
        if step < video_steps or imagine:
            advance = step + 1 < video_steps or imagine
            tau = actions.new_full(actions.shape[:1], video_times[step])
            velocity, memory = model.video(latents, tau, video_context, predict_from=1 if advance else frames)
            if step < video_steps:
                seen = model.seen_by_actions(memory, frames)
            if advance:
                latents[:, :, 1:] += (video_times[step + 1] - video_times[step]) * velocity
        tau = actions.new_full(actions.shape[:2], action_times[step])
        velocity = model.action(actions, tau, action_context, seen)
        actions = actions + (action_times[step + 1] - action_times[step]) * velocity
    return Sample(actions[:, 0], latents if imagine else None)
