"""Samples a chunk as a policy does: frames, states and noise go in, and normalised actions come out.

Everything that does not change between calls is computed beforehand. `ActionSampler.__call__` stays on the device, and
only the batch size varies in its shapes, so it can be traced or captured whole. The caller turns gradients off.

The letters in shapes are those of model/batch.py, and Y counts the layers of both experts.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from wamkit.data_prep.encoders.base import VideoEncoder
from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.experts import Context
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.sampler import Prediction, SamplingSchedule, denoise
from wamkit.pipeline.model.streams import NO_SIDE_STREAM, SideStream


class PolicyInputs(NamedTuple):
    """The tensors that are new in each call."""

    frames: Tensor  # uint8 [B, 3, 1, height, width], or latents [B, C, 1, H, W] for a sampler without an encoder
    state: Tensor  # [B, S], normalised
    video_noise: Tensor  # [B, C, T - 1, H, W]
    action_noise: Tensor  # [B, K, A]; the rows of a prefix hold its normalised actions instead
    is_prefix: Tensor | None = None  # [B, K] bool, for a model with `max_delay`

    def tensors(self) -> list[Tensor]:
        """Returns the fields that are not None."""
        return [tensor for tensor in self if tensor is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "PolicyInputs":
        """Returns these inputs with `function` applied to each tensor."""
        return PolicyInputs(*map(function, self.tensors()))


class ActionSampler:
    """Runs a model's denoising steps for a batch of observations.

    Args:
        model: The model, on the device and in the precision in which it will act.
        latent_shape: The frames, height and width of a window's latents.
        horizon: The number of actions in a chunk.
        text_len: The number of text tokens that the model reads.
        video: The encoder for the frames. Without one, the caller passes latents.
    """

    def __init__(
        self,
        model: WorldActionModel,
        latent_shape: Sequence[int],
        horizon: int,
        text_len: int,
        video: VideoEncoder | None = None,
    ) -> None:
        self.model = model
        self.horizon = horizon
        self.text_len = text_len
        self.video = video
        self.device = model.action.head.weight.device
        self.dtype = model.action.head.weight.dtype
        future = (latent_shape[0] - 1, *latent_shape[1:])
        with torch.no_grad():
            self._act_schedule = SamplingSchedule.build(model, future, horizon, False, self.device)
            self._imagine_schedule = SamplingSchedule.build(model, future, horizon, True, self.device)

    def use_fused_layers(self, batch_size: int, video: bool, action: bool) -> None:
        """Sets, for each expert, whether batches of `batch_size` run on fused kernels or on the plain blocks."""
        for expert, is_fused in zip(self.model.experts, (video, action), strict=True):
            expert.fused_layers.pop(batch_size, None)
            if is_fused:
                from wamkit.pipeline.model.fused.layers import fuse  # PyTorch's CPU build has no Triton.

                expert.fused_layers[batch_size] = fuse(expert, batch_size * self.horizon)

    def text_kv(self, embedding: Tensor) -> Tensor:
        """Returns the keys and values [Y, 2, tokens + 1, h, d] of an instruction's `embedding` [tokens, E].

        The last row stands for all of the padding.
        """
        tokens = len(embedding)
        # The rows are padded, so that a prompt of a new length compiles nothing.
        rows = F.pad(embedding.to(self.device, self.dtype), (0, 0, 0, self.text_len + 1 - tokens))
        return self._project(rows)[:, :, : tokens + 1].clone()

    def empty_context(self, batch_size: int) -> Tensor:
        """Returns a buffer [Y, 2, B, L + 1, h, d] for every layer's keys and values of the text and then the state."""
        architecture = self.model.architecture
        shape = (2 * architecture.layers, 2, batch_size, self.text_len + 1, architecture.heads, architecture.head_dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    @staticmethod
    def fill_context(context: Tensor, text_kvs: Sequence[Tensor]) -> None:
        """Writes `text_kvs`, which are results of `text_kv`, to the first samples of `context`."""
        for text_kv, sample in zip(text_kvs, context.unbind(2), strict=False):
            tokens = text_kv.shape[2] - 1
            sample[:, :, :tokens] = text_kv[:, :, :tokens]
            sample[:, :, tokens:] = text_kv[:, :, tokens:]

    def __call__(
        self, inputs: PolicyInputs, context: Tensor, imagine: bool = False, side_stream: SideStream = NO_SIDE_STREAM
    ) -> Prediction:
        """Samples a chunk for each of `inputs`, which are on the device.

        Args:
            inputs: The batch.
            context: A buffer that `fill_context` has filled. The state's row is written here.
            imagine: Whether to denoise the future video to its end, and return its latents too.
            side_stream: Where work that can overlap the video's runs.
        """
        side_stream.fork()
        current = self.video.encode(inputs.frames) if self.video else inputs.frames
        if self.model.proprio_encoder is not None:  # Otherwise the state's row is one more row of padding.
            with side_stream.concurrently():
                context[:, :, :, -1] = self._project(self.model.proprio_encoder(inputs.state.to(self.dtype)))
        layers = [KeysValues(*layer.unbind()) for layer in context.unbind()]
        schedule = self._imagine_schedule if imagine else self._act_schedule
        starts = (current, inputs.video_noise, inputs.action_noise)
        return denoise(self.model, schedule, layers, *starts, side_stream, is_prefix=inputs.is_prefix)

    def run(self, inputs: PolicyInputs, text_kvs: Sequence[Tensor], imagine: bool = False) -> Prediction:
        """Samples without a CUDA graph, given each sample's `text_kv`. The `inputs` may be on any device."""
        context = self.empty_context(len(text_kvs))
        self.fill_context(context, text_kvs)
        return self(inputs.map(lambda tensor: tensor.to(self.device)), context, imagine)

    def _project(self, rows: Tensor) -> Tensor:
        """Maps rows [R, E] to keys and values [Y, 2, R, h, d]. No row's result depends on another row."""
        context = Context(rows, torch.arange(len(rows), device=self.device)[None])
        tensors = [tensor for layer in self.model.context_kv(context) for tensor in layer]
        return torch.cat(tensors).unflatten(0, (-1, 2))
