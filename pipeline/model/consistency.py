"""The objective of `wam distill`: consistency distillation, anchored to the teacher. Shape letters are in batch.py."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from wamkit.configs.errors import UserError
from wamkit.configs.model import Architecture
from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.batch import Batch, Noise
from wamkit.pipeline.model.experts import ActionExpert
from wamkit.pipeline.model.flow import shift_tau
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.objective import Objective

HUBER_C = 0.001  # An error well above this costs its size, and one well below it its square.


class DistillationModels(NamedTuple):
    """The three models of a distillation. They differ only in their action experts, and share all frozen weights."""

    student: WorldActionModel
    teacher: WorldActionModel
    average: WorldActionModel  # the student's moving average


class _Velocity(NamedTuple):
    """Runs any action expert on what the frozen weights have made of one batch."""

    context_kv: list[KeysValues]
    video_kv: list[KeysValues]
    robot: Tensor
    is_prefix: Tensor | None

    def __call__(self, expert: ActionExpert, x: Tensor, tau: Tensor, run: Callable[..., Any] | None = None) -> Tensor:
        """Returns the velocity at `x` [B, M, K, A] and `tau` [B, M]. It is 0 in the prefix, which so stays clean."""
        time = expert.time_conditioning(tau, x.shape[2])
        velocity = (run or expert)(x, time, self.context_kv, self.video_kv, self.robot, self.is_prefix)
        return velocity if self.is_prefix is None else velocity.masked_fill(self.is_prefix[:, None, :, None], 0)


class ConsistencyLoss(Objective):
    """`train.objective=distill`: the student learns to reach in one step the actions that its teacher reaches in many.

    Args:
        architecture: The student's `model` settings.
        anchor_weight: The weight of the distance to the teacher's own result, beside 1 for the consistency loss.
        gap: How far apart the two noise levels of the consistency loss are, before the shift.
        teacher_steps: The number of equal steps in which the teacher denoises.
        decay: The share of the moving average that each update keeps.

    Attributes:
        models: The trainer sets these, since it is what loads, saves and updates them.
    """

    def __init__(
        self,
        architecture: Architecture,
        anchor_weight: NonNegativeFloat = 0.2,
        gap: Annotated[float, Field(gt=0, le=1)] = 0.1,
        teacher_steps: PositiveInt = 10,
        decay: Annotated[float, Field(ge=0, lt=1)] = 0.995,
    ) -> None:
        super().__init__(architecture)
        self.anchor_weight = anchor_weight
        self.gap = gap
        self.teacher_steps = teacher_steps
        self.decay = decay
        self.models: DistillationModels | None = None

    def __call__(self, model: Callable[..., Any], batch: Batch, noise: Noise) -> dict[str, Tensor]:
        """Returns each sample's `consistency` and `anchor` losses [B], and their `total`.

        Here `model` is the forward pass of the student's action expert alone.
        """
        if self.models is None:
            raise UserError("this objective needs a teacher; use `wam distill`, which sets train.objective=distill")
        student, teacher, average = self.models
        shift = self.architecture.action_shift
        tau = noise.tau_action
        # A shift by the reciprocal undoes a shift.
        lower_tau = shift_tau((shift_tau(tau, 1 / shift) - self.gap).clamp(min=0), shift)
        x = torch.lerp(batch.actions[:, None], noise.action, noise.tau_of_each_action)

        with torch.no_grad():
            velocity = _shared_passes(student, batch, noise)
            first_velocity = velocity(teacher.action, x, tau)
            lower_x = _step(x, first_velocity, tau - lower_tau)
            target_actions = _step(lower_x, velocity(average.action, lower_x, lower_tau), lower_tau)
            target_velocity = self._mean_velocity(velocity, teacher.action, x, tau, first_velocity)

        predicted = velocity(student.action, x, tau, run=model)
        error = _step(x, predicted, tau) - target_actions
        # Neither loss has flow matching's w(τ). That is 0 at τ = 1, the only point at which the student will act.
        consistency = _sample_means((error.square() + HUBER_C**2).sqrt() - HUBER_C, batch, noise)
        anchor = _sample_means((predicted - target_velocity).square(), batch, noise)
        return {"total": consistency + self.anchor_weight * anchor, "consistency": consistency, "anchor": anchor}

    def _mean_velocity(
        self, velocity: _Velocity, teacher: ActionExpert, x: Tensor, tau: Tensor, first_velocity: Tensor
    ) -> Tensor:
        """Returns the mean of the teacher's velocities on its way from `x` at `tau` to clean actions."""
        steps = self.teacher_steps
        velocities = [first_velocity]
        for step in range(1, steps):
            x = _step(x, velocities[-1], tau / steps)
            velocities.append(velocity(teacher, x, tau * (1 - step / steps)))
        return torch.stack(velocities).mean(0)


def _shared_passes(model: WorldActionModel, batch: Batch, noise: Noise) -> _Velocity:
    """Runs the video expert once, as acting does: on the current frame and, if actions see one, a future of noise."""
    latents = batch.latents[:, :, :1].float()
    if model.sees_future:
        latents = torch.cat([latents, noise.video], 2)
    context = model.context(batch.conditions)
    time = model.video.time_conditioning(torch.ones_like(noise.tau_video), latents.shape)
    _, video_kv = model.video(latents, time, model.video.context_kv(context), predict_from=latents.shape[2])
    return _Velocity(list(model.action.context_kv(context)), video_kv, batch.conditions.robot, noise.is_prefix)


def _step(x: Tensor, velocity: Tensor, length: Tensor) -> Tensor:
    """Takes an Euler step that lowers the noise level of each chunk by `length` [B, M]."""
    return x - length[..., None, None] * velocity


def _sample_means(losses: Tensor, batch: Batch, noise: Noise) -> Tensor:
    """Returns each sample's mean [B] of `losses` [B, M, K, A], over the places that its teacher was trained on."""
    is_target = batch.action_mask if noise.is_prefix is None else batch.action_mask & ~noise.is_prefix
    return FlowLoss.masked_mean(losses.mean(1), is_target[:, :, None] & batch.action_value_mask[:, None])
