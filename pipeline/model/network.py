"""The world action model, which joins the video expert and the action expert. Shape letters are in batch.py."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from wamkit.configs.model import Architecture
from wamkit.configs.spec import LATENT_CHANNELS, ModelSpec
from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.batch import Conditions
from wamkit.pipeline.model.end_layers import end_layer
from wamkit.pipeline.model.experts import ActionExpert, Context, Expert, TimeConditioning, VideoExpert
from wamkit.pipeline.model.initial import SkipInitialization


class WorldActionModel(nn.Module):
    """A video expert that predicts the future, and an action expert that attends to its keys and values in each layer.

    No video token attends to an action, so the video expert runs first and the action expert after it. Both attend to
    the instruction and the state by cross-attention.

    The constructor does not initialise the weights. Make the model with `on_meta`, and fill it with `load_weights`.

    Args:
        architecture: The sizes of the experts, and the paradigm.
        text_dim: E, the width of the text embeddings.
        action_dims: The number of values in each robot's action. With 0, the model has only the video expert.
        state_dims: The number of values in each robot's state. It is 0 for a robot without one.
        latent_shape: T, H and W, the frames, rows and columns of a window's latents.
    """

    def __init__(
        self,
        architecture: Architecture,
        text_dim: int,
        action_dims: Sequence[int],
        state_dims: Sequence[int],
        latent_shape: Sequence[int],
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.sees_future = architecture.row.sees_future
        self.video = VideoExpert(architecture, text_dim)
        self.has_actions = any(action_dims)
        if self.has_actions:
            self.action = ActionExpert(architecture, text_dim, action_dims)
        self.proprio_encoder = end_layer(state_dims, [text_dim] * len(state_dims)) if any(state_dims) else None
        self.future_queries = _FutureQueries(latent_shape) if architecture.future == "queries" else None

    @classmethod
    def on_meta(cls, spec: ModelSpec) -> "WorldActionModel":
        """Returns the model for `spec` on the meta device, where its weights have shapes but take no memory."""
        robots = [robot.inputs for robot in spec.robots] or [spec.inputs]
        action_dims = [inputs.action_dim for inputs in robots]
        state_dims = [inputs.state_dim for inputs in robots]
        with torch.device("meta"), SkipInitialization():
            return cls(spec.architecture, spec.inputs.text_dim, action_dims, state_dims, spec.inputs.latent_shape)

    @property
    def experts(self) -> list[Expert]:
        """The video expert, and then the action expert if there is one."""
        return [self.video, self.action] if self.has_actions else [self.video]

    def forward(
        self,
        latents: Tensor,
        actions: Tensor,
        tau_video: Tensor,
        tau_action: Tensor,
        conditions: Conditions,
        is_prefix: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Runs both experts once, as in training. sampler.py runs them for acting.

        Args:
            latents: The clean current frame, followed by the noised future [B, C, T, H, W].
            actions: The noised actions [B, M, K, A].
            tau_video: The noise level [B] of the future.
            tau_action: The noise level [B, M] of each chunk.
            conditions: The instruction, the state and the robot.
            is_prefix: Which of the `actions` [B, K] are clean, for a model with `max_delay`. None stands for none.

        Returns:
            The float32 velocities of the future [B, C, T - 1, H, W] and of the actions [B, M, K, A]. A velocity
            estimates the noise minus the clean data.
        """
        context = self.context(conditions)

        video_time = self.video.time_conditioning(tau_video, latents.shape)
        video_velocity, video_kv = self.video(latents, video_time, self.video.context_kv(context), predict_from=1)
        if not self.has_actions:
            return video_velocity, actions  # A is 0, so they are as empty as their velocity.
        if self.architecture.future != "noise":
            at_tau1 = self.video.time_conditioning(torch.ones_like(tau_video), latents.shape)
            video_kv = self.placeholder_future_kv(latents, at_tau1, self.video.context_kv(context))
        video_kv = self.visible_to_actions(video_kv, latents.shape[2])

        action_time = self.action.time_conditioning(tau_action, actions.shape[2])
        action_context = self.action.context_kv(context)
        action_velocity = self.action(actions, action_time, action_context, video_kv, conditions.robot, is_prefix)
        return video_velocity, action_velocity

    def context(self, conditions: Conditions) -> Context:
        """Returns the context of `conditions`, in which the embedded state is one more position after the text."""
        dtype = self.video.patch_embedding.weight.dtype
        rows = conditions.text.to(dtype)
        state_index = torch.zeros_like(conditions.text_index[:, 0])  # A sample with no state gets the zero row.
        if self.proprio_encoder is not None:
            appended_index = rows.shape[0] + torch.arange(state_index.shape[0], device=rows.device)
            state_index = torch.where(conditions.has_state, appended_index, state_index)
            rows = torch.cat([rows, self.proprio_encoder(conditions.state.to(dtype), conditions.robot)])
        return Context(rows, torch.cat([conditions.text_index, state_index[:, None]], 1))

    def context_kv(self, context: Context) -> list[KeysValues]:
        """Returns the keys and values of `context` for each video layer, and then for each action layer."""
        return [kv for expert in self.experts for kv in expert.context_kv(context)]

    def visible_to_actions(self, video_kv: list[KeysValues], frames: int) -> list[KeysValues]:
        """Returns the part of `video_kv` that actions attend to: all `frames`, or under `latent` only the current."""
        if self.sees_future:
            return video_kv
        return [kv.prefix(kv.keys.shape[1] // frames) for kv in video_kv]

    def placeholder_future_kv(
        self, latents: Tensor, at_tau1: TimeConditioning, context_kv: Iterable[KeysValues]
    ) -> list[KeysValues]:
        """Runs a video pass with zeros or learned queries in place of the future, for the ablations of `model.future`.

        Args:
            latents: The latents [B, C, T, H, W], of which only the current frame is used.
            at_tau1: The video expert's conditioning at τ = 1.
            context_kv: Each video layer's keys and values of the context.

        Returns:
            Each layer's keys and values.
        """
        future = torch.zeros_like(latents[:, :, 1:])
        if self.future_queries is not None:
            future = self.future_queries(future)
        filled = torch.cat([latents[:, :, :1], future], 2)
        _, video_kv = self.video(filled, at_tau1, context_kv, predict_from=filled.shape[2])
        return video_kv


class _FutureQueries(nn.Module):
    """A learned latent value for each place of the future."""

    def __init__(self, latent_shape: Sequence[int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(LATENT_CHANNELS, latent_shape[0] - 1, *latent_shape[1:]))

    def forward(self, zeros: Tensor) -> Tensor:
        return zeros + self.weight
