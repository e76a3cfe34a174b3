"""The one loss of all paradigms."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from wamkit.configs.model import Architecture
from wamkit.configs.spec import TIME_FACTOR
from wamkit.pipeline.model.batch import Batch, Noise
from wamkit.pipeline.model.flow import LossWeight


class Losses(NamedTuple):
    """One value for each sample; the loss of a batch is the mean."""

    total: Tensor
    video: Tensor  # before the paradigm's video weight
    action: Tensor


class FlowLoss:
    def __init__(self, architecture: Architecture) -> None:
        self.video_weight = architecture.row.video_weight
        self.weigh_video = LossWeight(architecture.video_shift)
        self.weigh_action = LossWeight(architecture.action_shift)

    def __call__(self, model: Callable[..., tuple[Tensor, Tensor]], batch: Batch, noise: Noise) -> Losses:
        current, future = batch.latents[:, :, :1].float(), batch.latents[:, :, 1:].float()
        actions = batch.actions[:, None]
        video_velocity, action_velocity = model(
            torch.cat([current, torch.lerp(future, noise.video, noise.tau_video.view(-1, 1, 1, 1, 1))], 2),
            torch.lerp(actions, noise.action, noise.tau_action[..., None, None]),
            noise.tau_video,
            noise.tau_action,
            batch.conditions,
        )

        frame_counts = ~batch.frame_is_pad[:, 1:].unflatten(1, (-1, TIME_FACTOR)).all(2)
        cell_counts = frame_counts[:, :, None, None] & batch.visible[:, None]
        video = _mean_where(cell_counts, (video_velocity - (noise.video - future)).square().mean(1))
        # w(1) is 0, which would leave the samples that τ-mixing put there untrained.
        video = video * torch.where(noise.tau_video == 1, 1.0, self.weigh_video(noise.tau_video))

        step_counts = ~batch.action_is_pad & batch.has_actions[:, None]
        errors = (action_velocity - (noise.action - actions)).square().mean(3)
        action = _mean_where(step_counts, (errors * self.weigh_action(noise.tau_action)[..., None]).mean(1))
        return Losses(self.video_weight * video + action, video, action)


def _mean_where(counts: Tensor, errors: Tensor) -> Tensor:
    """Each sample's mean over the places that count; 0 if none does."""
    return (errors * counts).flatten(1).sum(1) / counts.flatten(1).sum(1).clamp(min=1)
