"""The flow-matching loss, which trains all three paradigms. Shape letters are in batch.py."""

from typing import NamedTuple

import torch
from torch import Tensor

from wamkit.configs.model import Architecture
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.batch import Batch, Noise
from wamkit.pipeline.model.flow import LossWeight
from wamkit.pipeline.model.objective import ModelForward, Objective


class FlowOutput(NamedTuple):
    """The noised inputs of one forward pass, and what the model predicted from them. All are float32."""

    noise: Noise
    noised_future: Tensor  # [B, C, T - 1, H, W]
    noised_actions: Tensor  # [B, M, K, A]
    video_velocity: Tensor  # [B, C, T - 1, H, W]
    action_velocity: Tensor  # [B, M, K, A]

    @property
    def predicted_future(self) -> Tensor:
        """The clean future latents [B, C, T - 1, H, W] that the predicted velocity leads to."""
        return self.noised_future - self.noise.tau_video.view(-1, 1, 1, 1, 1) * self.video_velocity

    @property
    def predicted_actions(self) -> Tensor:
        """The clean, normalised actions [B, M, K, A] that the predicted velocity leads to."""
        return self.noised_actions - self.noise.tau_of_each_action * self.action_velocity


class FlowLoss(Objective):
    """The default objective, `train.objective=flow`: both experts learn the velocity from clean data to noise.

    To add a term, override `losses`. It gets the predictions, so the new term needs no second forward pass.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.video_weight = architecture.row.video_weight
        self.video_tau_weight = LossWeight(architecture.video_shift)
        self.action_tau_weight = LossWeight(architecture.action_shift)
        self._may_lack_values = True

    def setup(self, spec: ModelSpec, device: torch.device) -> None:
        """Spares a model of one robot the kernels that count each sample's action values. An override may omit it."""
        self._may_lack_values = bool(spec.robots)

    def __call__(self, model: ModelForward, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        """Returns the `losses` of one forward pass."""
        return self.losses(batch, self.predict(model, batch, noise))

    def predict(self, model: ModelForward, batch: Batch, noise: Noise) -> FlowOutput:
        """Noises the future and the actions of `batch` to x_τ = (1 − τ)·x + τ·noise, and runs `model` on them."""
        current = batch.latents[:, :, :1].float()
        future = batch.latents[:, :, 1:].float()
        noised_future = torch.lerp(future, noise.video, noise.tau_video.view(-1, 1, 1, 1, 1))
        noised_actions = torch.lerp(batch.actions[:, None], noise.action, noise.tau_of_each_action)
        latents = torch.cat([current, noised_future], 2)
        prefix = {} if noise.is_prefix is None else {"is_prefix": noise.is_prefix}
        velocities = model(latents, noised_actions, noise.tau_video, noise.tau_action, batch.conditions, **prefix)
        return FlowOutput(noise, noised_future, noised_actions, *velocities)

    def losses(self, batch: Batch, output: FlowOutput) -> dict[str, Tensor]:
        """Compares the predicted velocities with their target, which is the noise minus the clean data.

        Args:
            batch: The clean samples. Its `future_mask`, `action_mask` and `action_value_mask` say which places count.
            output: The noise, the noised inputs and the predictions.

        Returns:
            The `video` and `action` losses of each sample [B], and their `total`, in which the video loss is
            multiplied by `model.video_weight`.
        """
        noise = output.noise

        # The subtraction is in float32, even if the latents are stored in bf16.
        video_target = noise.video - batch.latents[:, :, 1:]
        video_error = (output.video_velocity - video_target).square().mean(1)  # [B, T - 1, H, W]
        # w(1) is 0, which would leave untrained the samples that τ-mixing put at τ = 1.
        tau_weight = torch.where(noise.tau_video == 1, 1.0, self.video_tau_weight(noise.tau_video))
        video = self.masked_mean(video_error, batch.future_mask) * tau_weight

        action = self._action_loss(batch, output) if batch.actions.numel() else torch.zeros_like(video)
        return {"total": self.video_weight * video + action, "video": video, "action": action}

    def _action_loss(self, batch: Batch, output: FlowOutput) -> Tensor:
        target = output.noise.action - batch.actions[:, None]
        error = (output.action_velocity - target).square().mean(3)  # [B, M, K]
        weighted_error = error * self.action_tau_weight(output.noise.tau_action)[..., None]
        is_prefix = output.noise.is_prefix
        is_target = batch.action_mask if is_prefix is None else batch.action_mask & ~is_prefix
        loss = self.masked_mean(weighted_error.mean(1), is_target)
        if not self._may_lack_values:
            return loss
        # Values that a robot lacks have no error, so this is the mean over its own. Else wide robots would dominate.
        own_values = batch.action_value_mask.sum(1).clamp(min=1)
        return loss / (own_values / batch.actions.shape[2])

    @staticmethod
    def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
        """Returns each sample's mean [B] of `values` where `mask` is true, or 0 if it never is. Both are [B, ...]."""
        if values.shape != mask.shape:
            raise ValueError(f"the values have the shape {list(values.shape)}, but the mask has {list(mask.shape)}")
        return (values * mask).flatten(1).sum(1) / mask.flatten(1).sum(1).clamp(min=1)
