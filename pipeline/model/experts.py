"""The two transformers: the video expert, and the narrower action expert. Shape letters are in batch.py."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from wamkit.configs.model import Architecture
from wamkit.configs.spec import LATENT_CHANNELS, PATCH
from wamkit.pipeline.model.attention import KeysValues, frequencies, rope_cache
from wamkit.pipeline.model.block import Block, BlockSizes, CrossAttentionKV, modulate
from wamkit.pipeline.model.end_layers import end_layer


class Context(NamedTuple):
    """What cross-attention attends to: each sample's L text positions, and then its state."""

    rows: Tensor  # [R + B, E]; the distinct text rows, and then each sample's embedded state
    positions: Tensor  # [B, L + 1]; the row at each position


class TimeConditioning(NamedTuple):
    """Tells an expert the noise level and the position of its tokens. Without gradients, B may be 1 for any batch."""

    embedding: Tensor  # [B, G, D]
    modulation: Tensor  # [B, G, 6, D]; the shifts, scales and gates that all blocks share
    rope: Tensor  # [2, G·N, 1, d]

    def split(self) -> list["TimeConditioning"]:
        """Returns the conditioning of each of the B samples by itself."""
        pairs = zip(self.embedding.split(1), self.modulation.split(1), strict=True)
        return [TimeConditioning(embedding, modulation, self.rope) for embedding, modulation in pairs]


class Expert(nn.Module):
    """What both experts have: embeddings of the context and of the time, and a stack of blocks.

    Attributes:
        readers: For each layer, the projection of the context to its cross-attention keys and values.
        activation_checkpointing: Whether to keep only each block's inputs for the backward pass.
        fused_layers: By batch size, the kernels that a policy has chosen to run in place of the blocks.
    """

    def __init__(self, architecture: Architecture, width: int, ffn: int, text_dim: int) -> None:
        super().__init__()
        self.sizes = BlockSizes(width, ffn, architecture.heads, architecture.head_dim)
        self.freq_dim = architecture.freq_dim
        self.time_dtype = torch.bfloat16 if architecture.round_times else torch.float32
        self.activation_checkpointing = False
        self.fused_layers: dict[int, Callable[..., tuple[Tensor, list[KeysValues]]]] = {}
        self.text_embedding = nn.Sequential(nn.Linear(text_dim, width), nn.GELU("tanh"), nn.Linear(width, width))
        self.time_embedding = nn.Sequential(nn.Linear(self.freq_dim, width), nn.SiLU(), nn.Linear(width, width))
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.readers = nn.ModuleList(CrossAttentionKV(self.sizes) for _ in range(architecture.layers))
        self.blocks = nn.ModuleList(Block(self.sizes) for _ in range(architecture.layers))

    def context_kv(self, context: Context) -> Iterator[KeysValues]:
        """Yields each layer's keys and values [B, L + 1, h, d] of `context`, computed when that layer asks for them."""
        rows = self.text_embedding(context.rows)
        for reader in self.readers:
            yield reader(rows, context.positions)

    def embed_time(self, tau: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the embedding [B, G, D] and the modulation [B, G, 6, D] of the noise levels `tau` [B, G]."""
        timestep = (1000 * tau).to(self.time_dtype)
        # The angles reach 1000, where float32 would keep only four decimals.
        angles = timestep.double()[..., None] * frequencies(self.freq_dim // 2, tau.device)
        dtype = next(self.time_embedding.parameters()).dtype
        embedding = self.time_embedding(torch.cat([angles.cos(), angles.sin()], -1).to(dtype))
        return embedding, self.time_projection(embedding).unflatten(-1, (6, -1))

    def _run_blocks(
        self,
        x: Tensor,
        time: TimeConditioning,
        context_kv: Iterable[KeysValues],
        video_kv: Sequence[KeysValues] | None = None,
        kv_only_groups: int = 0,
        is_prefix: Tensor | None = None,
    ) -> tuple[Tensor, list[KeysValues]]:
        """Runs all blocks as `Block.forward` says. Returns the tokens, and each layer's keys and values."""
        if fused := self.fused_layers.get(len(x)):
            return fused(x, time, context_kv, video_kv, kv_only_groups, is_prefix)
        checkpointing = self.activation_checkpointing and torch.is_grad_enabled()
        # The layers' gradients of this are then added up in float32 by one kernel, and not rounded after each layer.
        modulations = time.modulation.expand(len(self.blocks), -1, -1, -1, -1).unbind()
        layer_kvs = []
        for layer, (block, layer_context) in enumerate(zip(self.blocks, context_kv, strict=True)):
            run = partial(checkpoint, block, use_reentrant=False) if checkpointing else block
            layer_video = video_kv[layer] if video_kv else None
            # Before the last layer, every group's output is needed for the next layer's keys and values.
            kv_only = kv_only_groups if layer == len(self.blocks) - 1 else 0
            x, kv = run(x, modulations[layer], time.rope, layer_context, layer_video, kv_only, is_prefix)
            layer_kvs.append(kv)
        return x, layer_kvs


class PatchEmbedding(nn.Conv3d):
    """Turns each 2×2 patch of a latent frame into a token."""

    def forward(self, input: Tensor) -> Tensor:
        """Maps latents [B, C, T, H, W] to tokens [B, T, N, D]. The patches do not overlap, so it is one product."""
        cells = input.unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))  # [B, C, T, H / 2, 2, W / 2, 2]
        patches = cells.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(2, 3)  # [B, T, N, C·2·2]
        return F.linear(patches.to(self.weight.dtype), self.weight.flatten(1), self.bias)


class VideoHead(nn.Module):
    """Turns each token back into the velocity of its 2×2 patch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(1, 2, width))
        self.head = nn.Linear(width, PATCH * PATCH * LATENT_CHANNELS)

    def forward(self, x: Tensor, time_embedding: Tensor, rows: int) -> Tensor:
        """Maps tokens [B, T, N, D], which lie in `rows` rows, to [B, C, T, H, W]. `time_embedding` is [B, T, D]."""
        shift, scale = (self.modulation + time_embedding[:, :, None])[:, :, :, None].unbind(2)
        patches = self.head(modulate(x, shift, scale)).unflatten(3, (PATCH, PATCH, -1))
        grid = patches.unflatten(2, (rows, -1))  # [B, T, H / 2, W / 2, 2, 2, C]
        return grid.permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)


class VideoExpert(Expert):
    """Wan2.2's transformer. From the clean current frame and a noised future, it predicts the future's velocity."""

    def __init__(self, architecture: Architecture, text_dim: int) -> None:
        super().__init__(architecture, architecture.width, architecture.ffn, text_dim)
        patch = (1, PATCH, PATCH)
        self.patch_embedding = PatchEmbedding(LATENT_CHANNELS, architecture.width, patch, patch)
        self.head = VideoHead(architecture.width)

    def time_conditioning(self, tau: Tensor, shape: Sequence[int]) -> TimeConditioning:
        """Returns the conditioning of latents whose `shape` ends in T, H, W, and whose future is at `tau` [B]."""
        frames, height, width = shape[-3:]
        # There is one τ for each frame, and not one for each token. The current frame is clean, so its τ is 0.
        frame_taus = F.pad(tau[:, None].expand(-1, frames - 1), (1, 0))
        embedding, modulation = self.embed_time(frame_taus)
        grid = (frames, height // PATCH, width // PATCH)
        return TimeConditioning(embedding, modulation, rope_cache(grid, self.sizes.head_dim, tau.device))

    def forward(
        self,
        latents: Tensor,
        time: TimeConditioning,
        context_kv: Iterable[KeysValues],
        predict_from: int,
        earlier_kv: Sequence[KeysValues] | None = None,
    ) -> tuple[Tensor, list[KeysValues]]:
        """Runs one video pass.

        Args:
            latents: The clean current frame and the noised future [B, C, T, H, W].
            time: The result of `time_conditioning`.
            context_kv: Each layer's keys and values of the context.
            predict_from: The first frame whose velocity is wanted. It is 1 for the future, or T for no velocity.
            earlier_kv: The keys and values of an earlier pass on the same current frame. That frame attends only to
                itself, so with these it need not be run again.

        Returns:
            The float32 velocity [B, C, T - predict_from, H, W], and each layer's keys and values [B, T·N, h, d].
        """
        _, _, frames, height, _ = latents.shape
        kv_only = predict_from == frames
        if earlier_kv is None:
            tokens = self.patch_embedding(latents)
            x, layer_kvs = self._run_blocks(tokens, time, context_kv, kv_only_groups=predict_from)
        else:
            x, layer_kvs = self._run_future(latents, time, context_kv, earlier_kv, kv_only)
        if kv_only:
            return latents[:, :, frames:], layer_kvs
        return self.head(x, time.embedding[:, predict_from:], height // PATCH).float(), layer_kvs

    def _run_future(
        self,
        latents: Tensor,
        time: TimeConditioning,
        context_kv: Iterable[KeysValues],
        earlier_kv: Sequence[KeysValues],
        kv_only: bool,
    ) -> tuple[Tensor, list[KeysValues]]:
        """Runs only the future frames. They share a τ, so they are one group, which attends to the current frame."""
        x = self.patch_embedding(latents[:, :, 1:])
        batch, _, frame_tokens, width = x.shape
        current_kv = [kv.prefix(frame_tokens) for kv in earlier_kv]
        time = TimeConditioning(time.embedding[:, 1:2], time.modulation[:, 1:2], time.rope[:, frame_tokens:])
        x, future_kv = self._run_blocks(x.view(batch, 1, -1, width), time, context_kv, current_kv, int(kv_only))
        layer_kvs = [current.prepend_to(future, 1) for current, future in zip(current_kv, future_kv, strict=True)]
        return x.view(batch, -1, frame_tokens, width), layer_kvs


class ActionExpert(Expert):
    """Predicts the velocity of a noised chunk of actions. Each layer attends to the same layer of the video expert."""

    def __init__(self, architecture: Architecture, text_dim: int, action_dims: Sequence[int]) -> None:
        super().__init__(architecture, architecture.action_width, architecture.action_ffn, text_dim)
        widths = [architecture.action_width] * len(action_dims)  # There is one size for each robot.
        self.action_encoder = end_layer(action_dims, widths)
        self.head = end_layer(widths, action_dims)
        self.takes_prefix = architecture.max_delay > 0
        for block in self.blocks:
            cast(Block, block).is_attended_to = False

    def time_conditioning(self, tau: Tensor, horizon: int) -> TimeConditioning:
        """Returns the conditioning of M chunks of `horizon` actions each, at the noise levels `tau` [B, M]."""
        rope = rope_cache([horizon], self.sizes.head_dim, tau.device)
        # A prefix is clean, so it takes the vectors of τ = 0. They come first, as those of a video's current frame do.
        embedding, modulation = self.embed_time(F.pad(tau, (1, 0)) if self.takes_prefix else tau)
        return TimeConditioning(embedding, modulation, rope.repeat(1, tau.shape[1], 1, 1))

    def forward(
        self,
        actions: Tensor,
        time: TimeConditioning,
        context_kv: Iterable[KeysValues],
        video_kv: Sequence[KeysValues],
        robot: Tensor | None = None,
        is_prefix: Tensor | None = None,
    ) -> Tensor:
        """Runs one action pass.

        Args:
            actions: The noised actions [B, M, K, A]. The M chunks of a sample do not attend to each other.
            time: The result of `time_conditioning`.
            context_kv: Each layer's keys and values of the context.
            video_kv: Each layer's keys and values of the video tokens that the actions may see.
            robot: Each sample's robot [B], which only a model of several needs.
            is_prefix: Which of the `actions` [B, K] are clean. Their velocity is untrained. None stands for none.

        Returns:
            The float32 velocity [B, M, K, A].
        """
        if self.takes_prefix and is_prefix is None:
            time = time._replace(modulation=time.modulation[:, 1:])
        elif is_prefix is not None and not self.takes_prefix:
            raise ValueError("only a model with max_delay above 0 takes is_prefix")
        x = self.action_encoder(actions.to(self.action_encoder.weight.dtype), robot)
        x, _ = self._run_blocks(x, time, context_kv, video_kv, is_prefix=is_prefix)
        return self.head(x, robot).float()
