"""A chunk as a policy runs it: frames, states and noise in, normalised actions out, with all else made beforehand.

`ActionSampler.__call__` stays on the device and meets no shape but the batch size, so it can be traced or captured whole.
Shape letters are in model/batch.py; Y counts the layers of both experts. The caller turns gradients off.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from wamkit.configs.spec import HORIZON, LATENT_FRAMES
from wamkit.data_prep.encoders.base import VideoEncoder
from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.network import Context, WorldActionModel
from wamkit.pipeline.model.sampler import Prediction, SamplingSchedule, denoise
from wamkit.pipeline.model.streams import NO_SIDE_STREAM, SideStream


class PolicyInputs(NamedTuple):
    """What is new in each call."""

    frames: Tensor  # uint8 [B, 3, 1, height, width]; for a chunk without an encoder, latents [B, C, 1, H, W]
    state: Tensor  # [B, S], normalised
    video_noise: Tensor  # [B, C, T - 1, H, W]
    action_noise: Tensor  # [B, K, A]


class ActionSampler:
    def __init__(
        self, model: WorldActionModel, latent_size: Sequence[int], text_len: int, video: VideoEncoder | None = None
    ) -> None:
        self.model, self.text_len, self.video = model, text_len, video
        self.device, self.dtype = model.action.head.weight.device, model.action.head.weight.dtype
        future = (LATENT_FRAMES - 1, *latent_size)
        with torch.no_grad():
            self._acting, self._imagining = [
                SamplingSchedule.build(model, future, HORIZON, imagine, self.device) for imagine in (False, True)
            ]

    def read(self, embedding: Tensor) -> Tensor:
        """An instruction's keys and values [Y, 2, tokens + 1, h, d]. The last row is that of all padding."""
        # Padded, so that a prompt of a new length compiles nothing.
        rows = F.pad(embedding.to(self.device, self.dtype), (0, 0, 0, self.text_len + 1 - len(embedding)))
        return self._project(rows)[:, :, : len(embedding) + 1].clone()

    def _project(self, rows: Tensor) -> Tensor:
        """[R, E] → [Y, 2, R, h, d]. A row's keys and values depend on no other row."""
        context = Context(rows, torch.arange(len(rows), device=self.device)[None])
        return torch.cat([tensor for layer in self.model.context_kv(context) for tensor in layer]).unflatten(0, (-1, 2))

    def empty_context(self, size: int) -> Tensor:
        """[Y, 2, B, L + 1, h, d]: every layer's keys and values of the text, and then of the state."""
        a = self.model.architecture
        shape = (2 * a.layers, 2, size, self.text_len + 1, a.heads, a.head_dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    @staticmethod
    def spread(texts: Sequence[Tensor], context: Tensor) -> None:
        """Writes results of `read` to the first samples of `context`."""
        for text, place in zip(texts, context.unbind(2), strict=False):
            tokens = text.shape[2] - 1
            place[:, :, :tokens], place[:, :, tokens:] = text[:, :, :tokens], text[:, :, tokens:]

    def __call__(
        self, given: PolicyInputs, context: Tensor, imagine: bool = False, lane: SideStream = NO_SIDE_STREAM
    ) -> Prediction:
        lane.fork()
        current = self.video.encode(given.frames) if self.video else given.frames
        if self.model.proprio_encoder is not None:  # Otherwise the state's row is one more of padding.
            with lane.concurrently():
                context[:, :, :, -1] = self._project(self.model.proprio_encoder(given.state.to(self.dtype)))
        layers = [KeysValues(*layer.unbind()) for layer in context.unbind()]
        schedule = self._imagining if imagine else self._acting
        return denoise(self.model, schedule, layers, current, given.video_noise, given.action_noise, lane)

    def run(self, given: PolicyInputs, texts: Sequence[Tensor], imagine: bool = False) -> Prediction:
        """Without a graph. `given` may be on any device."""
        context = self.empty_context(len(texts))
        self.spread(texts, context)
        return self(PolicyInputs(*(tensor.to(self.device) for tensor in given)), context, imagine)
