"""The Euler sampler, which turns noise into actions under all three paradigms. Shape letters are in batch.py."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.batch import Conditions
from wamkit.pipeline.model.experts import TimeConditioning
from wamkit.pipeline.model.flow import sampling_times
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.streams import NO_SIDE_STREAM, SideStream


class Prediction(NamedTuple):
    """What the sampler returns."""

    actions: Tensor  # [B, K, A], normalised
    latents: Tensor | None  # [B, C, T, H, W]; the current frame and the imagined future, if that was asked for


class EulerStep(NamedTuple):
    """One step of one expert: x becomes x + delta_tau · velocity."""

    time: TimeConditioning  # at the τ from which the step starts
    delta_tau: float  # negative, since sampling goes from τ = 1 to τ = 0


class SamplingSchedule(NamedTuple):
    """Each expert's Euler steps. They depend only on the weights and the shapes, so a policy builds them once."""

    video: list[EulerStep]
    action: list[EulerStep]  # empty for a model of video alone
    video_steps: int  # how many video passes the actions attend to
    imagine: bool  # whether to go on and denoise the whole future, which leaves the actions as they are

    @classmethod
    def build(
        cls, model: WorldActionModel, future_shape: Sequence[int], horizon: int, imagine: bool, device: torch.device
    ) -> "SamplingSchedule":
        """Computes the schedule that the model's architecture asks for.

        Args:
            model: The model, with its weights.
            future_shape: A shape that ends in the future's T - 1, H and W.
            horizon: K, the number of actions in a chunk.
            imagine: Whether the whole future is to be denoised too.
            device: The model's device.
        """
        architecture = model.architecture
        future_frames, height, width = future_shape[-3:]
        frames = 1 + future_frames if model.sees_future or imagine else 1
        video_passes = architecture.action_steps if imagine else architecture.row.video_steps

        video_taus = sampling_times(architecture.action_steps, architecture.video_shift)
        action_taus = sampling_times(architecture.action_steps, architecture.action_shift)
        video = model.video.time_conditioning(_as_tensor(video_taus[:video_passes], device), (frames, height, width))
        action_steps = []
        if model.has_actions:
            action = model.action.time_conditioning(_as_tensor(action_taus[:-1], device)[:, None], horizon)
            action_steps = _euler_steps(action_taus, action)
        return cls(_euler_steps(video_taus, video), action_steps, architecture.row.video_steps, imagine)


def _as_tensor(taus: list[float], device: torch.device) -> Tensor:
    # Copying a list to a GPU would wait for the GPU.
    return torch.stack([torch.full((), tau, device=device) for tau in taus])


def _euler_steps(taus: list[float], times: TimeConditioning) -> list[EulerStep]:
    return [EulerStep(time, taus[k + 1] - taus[k]) for k, time in enumerate(times.split())]


class KVCache(KeysValues):
    """One layer's video keys and values, with room behind them where each step writes those of the actions.

    Concatenating the two anew would copy ten times as much, in every layer of every step.
    """

    @classmethod
    def with_room(cls, video_kv: KeysValues, horizon: int) -> KeysValues:
        """Returns a copy of `video_kv` with room for `horizon` actions."""
        return cls(*(F.pad(tensor, (0, 0, 0, 0, 0, horizon)) for tensor in video_kv))

    def prepend_to(self, other: KeysValues, groups: int) -> KeysValues:
        """Writes `other`, which must be one group, into the room. Returns the whole cache."""
        for cached, new in zip(self, other, strict=True):
            cached[:, -new.shape[1] :] = new
        return KeysValues(*self)


def denoise(
    model: WorldActionModel,
    schedule: SamplingSchedule,
    context_kv: Sequence[KeysValues],
    current: Tensor,
    video_noise: Tensor,
    action_noise: Tensor,
    side_stream: SideStream = NO_SIDE_STREAM,
    robot: Tensor | None = None,
    padding: Tensor | None = None,
    is_prefix: Tensor | None = None,
) -> Prediction:
    """Takes Euler steps from pure noise to a chunk of actions.

    The video expert runs during the first `schedule.video_steps` steps, and later steps reuse its last keys and values.
    So Simple-WAM makes one video pass on a future of pure noise, and an explicit model makes one in every step.

    Args:
        model: The model, with its weights.
        schedule: The steps to take.
        context_kv: The result of `model.context_kv`.
        current: The latents of the current frame [B, C, 1, H, W]. If they are smaller than the noise, they are padded
            to it as in training, and the imagined latents are cropped to their size again.
        video_noise: Where the future starts [B, C, T - 1, H, W].
        action_noise: Where the actions start [B, K, A].
        side_stream: The first action step runs on this, one layer behind the first video pass.
        robot: Each sample's robot [B], which only a model of several needs.
        padding: Where `current` has already been padded [B, 1, 1, H, W], if it has.
        is_prefix: The rows [B, K] in which `action_noise` holds clean actions in place of noise. They are held as they
            are, and the other actions continue from them. Only a model with `max_delay` takes it.
    """
    layers = model.architecture.layers
    video_context, action_context = context_kv[:layers], context_kv[layers:]
    latents = current.float()
    height, width = current.shape[3:]
    if (height, width) != video_noise.shape[3:]:
        margins = (0, video_noise.shape[4] - width, 0, video_noise.shape[3] - height)
        padding = F.pad(torch.zeros_like(latents[:, :1], dtype=torch.bool), margins, value=True)
        latents = F.pad(latents, margins)
    if model.sees_future or schedule.imagine:
        latents = torch.cat([latents, video_noise], 2)
    frames = latents.shape[2]
    actions = action_noise[:, None]
    is_fused = model.has_actions and len(actions) in model.action.fused_layers
    # Fused layers read the video's keys and values where they lie.
    to_cache = KeysValues._make if is_fused else partial(KVCache.with_room, horizon=actions.shape[2])

    video_steps = schedule.video_steps
    if model.architecture.future != "noise":
        # In these ablations the actions attend to this one pass, and never to a noised future.
        video_context_marked = side_stream.mark_layers(video_context)
        placeholder_kv = model.placeholder_future_kv(latents, schedule.video[0].time, video_context_marked)
        caches = side_stream.map_when_ready(to_cache, placeholder_kv)
        video_steps = 0

    video_kv = None
    for k in range(model.architecture.action_steps):
        if k < video_steps or schedule.imagine:
            video_step = schedule.video[k]
            # The last pass that the actions attend to needs no velocity, unless the future is to be imagined.
            steps_future = k + 1 < video_steps or schedule.imagine
            predict_from = 1 if steps_future else frames
            video_context_marked = side_stream.mark_layers(video_context)
            velocity, video_kv = model.video(latents, video_step.time, video_context_marked, predict_from, video_kv)
            if k < video_steps:
                caches = side_stream.map_when_ready(to_cache, model.visible_to_actions(video_kv, frames))
            if steps_future:
                if padding is not None:
                    # Padding is no target, so the model's velocity there is untrained. The true one is the noise.
                    velocity = torch.where(padding, video_noise, velocity)
                latents[:, :, 1:].add_(velocity, alpha=video_step.delta_tau)
        if model.has_actions:
            action_step = schedule.action[k]
            with side_stream.concurrently():
                action_velocity = model.action(actions, action_step.time, action_context, caches, robot, is_prefix)
                moved = actions.add(action_velocity, alpha=action_step.delta_tau)
                actions = moved if is_prefix is None else torch.where(is_prefix[:, None, :, None], actions, moved)
        # A later video pass joins its keys to the current frame's only at its end, so nothing can overlap with it.
        side_stream = NO_SIDE_STREAM
    return Prediction(actions[:, 0], latents[..., :height, :width] if schedule.imagine else None)


@torch.no_grad()
def sample(
    model: WorldActionModel,
    current: Tensor,
    conditions: Conditions,
    video_noise: Tensor,
    action_noise: Tensor,
    imagine: bool = False,
    padding: Tensor | None = None,
    is_prefix: Tensor | None = None,
) -> Prediction:
    """Calls `denoise` and keeps nothing from one call to the next, which suits weights that are still being trained.

    Args:
        model: The model, with its weights.
        current: The latents of the current frame [B, C, 1, H, W].
        conditions: The instruction, the state and the robot.
        video_noise: Where the future starts [B, C, T - 1, H, W].
        action_noise: Where the actions start [B, K, A].
        imagine: Whether to denoise the whole future too, and return it.
        padding: Where `current` has already been padded [B, 1, 1, H, W], if it has.
        is_prefix: The rows [B, K] in which `action_noise` holds clean actions, as in `denoise`.
    """
    schedule = SamplingSchedule.build(model, video_noise.shape, action_noise.shape[1], imagine, current.device)
    context_kv = model.context_kv(model.context(conditions))
    starts = (current, video_noise, action_noise)
    return denoise(model, schedule, context_kv, *starts, NO_SIDE_STREAM, conditions.robot, padding, is_prefix)
