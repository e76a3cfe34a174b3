"""The one sampler of all paradigms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.batch import Conditions
from wamkit.pipeline.model.flow import sampling_times
from wamkit.pipeline.model.network import TimeConditioning, WorldActionModel
from wamkit.pipeline.model.streams import NO_SIDE_STREAM, SideStream


class Prediction(NamedTuple):
    actions: Tensor  # [B, K, A], normalised
    latents: Tensor | None  # [B, C, T, H, W]: the current frame and the imagined future, if asked for


class Step(NamedTuple):
    timing: TimeConditioning
    length: float  # the change in τ


class SamplingSchedule(NamedTuple):
    """Each expert's Euler steps. They depend on the weights and shapes alone, so a policy makes them once."""

    video: list[Step]
    action: list[Step]
    video_steps: int  # the passes that the actions read
    imagine: bool  # go on to denoise the whole future, which leaves the actions as they are

    @classmethod
    def build(
        cls, model: WorldActionModel, future_shape: Sequence[int], horizon: int, imagine: bool, device: torch.device
    ) -> "SamplingSchedule":
        a = model.architecture
        future, height, width = future_shape[-3:]
        shape = (1 + future if model.sees_future or imagine else 1, height, width)
        video, action = (sampling_times(a.action_steps, shift) for shift in (a.video_shift, a.action_shift))
        passes = a.action_steps if imagine else a.row.video_steps
        return cls(
            _steps(video, model.video.time_conditioning(_levels(video[:passes], device), shape)),
            _steps(action, model.action.time_conditioning(_levels(action[:-1], device)[:, None], horizon)),
            a.row.video_steps,
            imagine,
        )


def _levels(times: list[float], device: torch.device) -> Tensor:
    # Copying a list to a GPU would wait for it.
    return torch.stack([torch.full((), time, device=device) for time in times])


def _steps(times: list[float], timing: TimeConditioning) -> list[Step]:
    return [Step(row, times[k + 1] - times[k]) for k, row in enumerate(timing.rows())]


class KVCache(KeysValues):
    """A layer's video keys and values, with room behind them where each step writes the actions' own.

    Joining the two anew would copy ten times as much, in every layer of every step.
    """

    def before_each(self, own: KeysValues, groups: int) -> KeysValues:
        for whole, tail in zip(self, own, strict=True):
            whole[:, -tail.shape[1] :] = tail
        return KeysValues(*self)


def denoise(
    model: WorldActionModel,
    schedule: SamplingSchedule,
    context: Sequence[KeysValues],
    current: Tensor,
    video_noise: Tensor,
    action_noise: Tensor,
    lane: SideStream = NO_SIDE_STREAM,
) -> Prediction:
    """Euler steps from the noise, given the `current` frame [B, C, 1, H, W] and the `context` of `model.read`.

    The video expert runs during the first `video_steps` steps; later steps reuse its last keys and values.
    The first action step runs in the `lane`, a layer behind the first video pass.
    """
    a = model.architecture
    video_context, action_context = context[: a.layers], context[a.layers :]
    latents, actions = current.float(), action_noise[:, None]
    if model.sees_future or schedule.imagine:
        latents = torch.cat([latents, video_noise], 2)
    frames, horizon, video_steps = latents.shape[2], actions.shape[2], schedule.video_steps

    def with_room(layer: KeysValues) -> KeysValues:
        return KVCache(*(F.pad(tensor, (0, 0, 0, 0, 0, horizon)) for tensor in layer))

    if a.future != "noise":
        filled = model.read_filled(latents, schedule.video[0].timing, lane.lead(video_context))
        seen, video_steps = lane.follow(with_room, filled), 0
    memory = None
    for k, step in enumerate(schedule.action):
        if k < video_steps or schedule.imagine:
            advance = k + 1 < video_steps or schedule.imagine
            timing, length = schedule.video[k]
            velocity, memory = model.video(latents, timing, lane.lead(video_context), 1 if advance else frames, memory)
            if k < video_steps:
                seen = lane.follow(with_room, model.seen_by_actions(memory, frames))
            if advance:
                latents[:, :, 1:].add_(velocity, alpha=length)
        with lane.concurrently():
            actions = actions.add(model.action(actions, step.timing, action_context, seen), alpha=step.length)
        lane = NO_SIDE_STREAM  # A later video pass joins its keys to the current frame's only at its end.
    return Prediction(actions[:, 0], latents if schedule.imagine else None)


@torch.no_grad()
def sample(
    model: WorldActionModel,
    current: Tensor,
    conditions: Conditions,
    video_noise: Tensor,
    action_noise: Tensor,
    imagine: bool = False,
) -> Prediction:
    """`denoise` with nothing kept from one call to the next, for weights that are still changing."""
    schedule = SamplingSchedule.build(model, video_noise.shape, action_noise.shape[1], imagine, current.device)
    return denoise(model, schedule, model.context_kv(model.context(conditions)), current, video_noise, action_noise)
