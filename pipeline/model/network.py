"""The world action model: a video expert, and an action expert that reads its keys and values layer by layer."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from wamkit.configs.model import Architecture
from wamkit.configs.spec import LATENT_CHANNELS, LATENT_FRAMES, PATCH, ModelSpec
from wamkit.pipeline.model.attention import KeysValues, frequencies, rope_cache
from wamkit.pipeline.model.batch import Conditions
from wamkit.pipeline.model.block import Block, CrossAttentionKV, Sizes, modulate


class Context(NamedTuple):
    rows: Tensor  # [R + B, E]: the distinct text rows, then each sample's state row
    positions: Tensor  # [B, L + 1] into `rows`


class TimeConditioning(NamedTuple):
    """What an expert makes of its tokens' times and places. Without gradients, B may be 1 for a whole batch."""

    embedding: Tensor  # [B, G, D]
    vectors: Tensor  # [B, G, 6, D]
    rotation: Tensor

    def rows(self) -> list["TimeConditioning"]:
        pairs = zip(self.embedding.split(1), self.vectors.split(1), strict=True)
        return [TimeConditioning(*pair, self.rotation) for pair in pairs]


class Expert(nn.Module):
    def __init__(self, a: Architecture, width: int, ffn: int, text_dim: int) -> None:
        super().__init__()
        self.sizes = Sizes(width, ffn, a.heads, a.head_dim)
        self.freq_dim = a.freq_dim
        self.time_dtype = torch.bfloat16 if a.round_times else torch.float32
        self.activation_checkpointing = False  # keep only each block's input for the backward pass
        self.text_embedding = nn.Sequential(nn.Linear(text_dim, width), nn.GELU("tanh"), nn.Linear(width, width))
        self.time_embedding = nn.Sequential(nn.Linear(a.freq_dim, width), nn.SiLU(), nn.Linear(width, width))
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.readers = nn.ModuleList(CrossAttentionKV(self.sizes) for _ in range(a.layers))
        self.blocks = nn.ModuleList(Block(self.sizes) for _ in range(a.layers))

    def context_kv(self, context: Context) -> Iterator[KeysValues]:
        """Each layer's keys and values of the context, made when that layer asks for them."""
        rows = self.text_embedding(context.rows)
        for reader in self.readers:
            yield reader(rows, context.positions)

    def embed_time(self, tau: Tensor) -> tuple[Tensor, Tensor]:
        """τ [...] → the embedding [..., D] and the blocks' six vectors [..., 6, D]."""
        # Angles reach 1000, where float32 would keep only four decimals.
        angles = (1000 * tau).to(self.time_dtype).double()[..., None] * frequencies(self.freq_dim // 2, tau.device)
        dtype = next(self.time_embedding.parameters()).dtype
        embedding = self.time_embedding(torch.cat([angles.cos(), angles.sin()], -1).to(dtype))
        return embedding, self.time_projection(embedding).unflatten(-1, (6, -1))

    def run_blocks(
        self,
        x: Tensor,
        timing: TimeConditioning,
        context: Iterable[KeysValues],
        video: Sequence[KeysValues] | None = None,
        skip: int = 0,
    ) -> tuple[Tensor, list[KeysValues]]:
        """The output of all but the first `skip` groups, and every layer's keys and values."""
        memory, recompute = [], self.activation_checkpointing and torch.is_grad_enabled()
        for layer, (block, text) in enumerate(zip(self.blocks, context, strict=True)):
            run = partial(checkpoint, block, use_reentrant=False) if recompute else block
            is_last = layer == len(self.blocks) - 1
            x, own = run(
                x, timing.vectors, timing.rotation, text, video[layer] if video else None, skip if is_last else 0
            )
            memory.append(own)
        return x, memory


class PatchEmbedding(nn.Conv3d):
    """A convolution whose stride is its size is one matrix product: [B, C, T, H, W] → [B, T, N, D]."""

    def forward(self, input: Tensor) -> Tensor:
        cells = input.unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))
        patches = cells.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(2, 3)
        return F.linear(patches.to(self.weight.dtype), self.weight.flatten(1), self.bias)


class VideoHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(1, 2, width))
        self.head = nn.Linear(width, PATCH * PATCH * LATENT_CHANNELS)

    def forward(self, x: Tensor, time_embedding: Tensor, rows: int) -> Tensor:
        """[B, T, N, D] → [B, C, T, H, W]."""
        shift, scale = (self.modulation + time_embedding[:, :, None])[:, :, :, None].unbind(2)
        patches = self.head(modulate(x, shift, scale)).unflatten(3, (PATCH, PATCH, -1)).unflatten(2, (rows, -1))
        return patches.permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)


class VideoExpert(Expert):
    def __init__(self, a: Architecture, text_dim: int) -> None:
        super().__init__(a, a.width, a.ffn, text_dim)
        self.patch_embedding = PatchEmbedding(LATENT_CHANNELS, a.width, (1, PATCH, PATCH), (1, PATCH, PATCH))
        self.head = VideoHead(a.width)

    def time_conditioning(self, tau: Tensor, shape: Sequence[int]) -> TimeConditioning:
        """For latents whose `shape` ends in T, H, W, with the future at τ [B]."""
        frames, height, width = shape[-3:]
        # A sample has one time for each frame, not one for each token.
        times = self.embed_time(F.pad(tau[:, None].expand(-1, frames - 1), (1, 0)))
        grid = (frames, height // PATCH, width // PATCH)
        return TimeConditioning(*times, rope_cache(grid, self.sizes.head_dim, tau.device))

    def forward(
        self,
        latents: Tensor,
        timing: TimeConditioning,
        context: Iterable[KeysValues],
        predict_from: int,
        earlier: Sequence[KeysValues] | None = None,
    ) -> tuple[Tensor, list[KeysValues]]:
        """The velocity of latent frames `predict_from`…, and every layer's keys and values.

        Frame 0 is clean and reads only itself, so its keys and values from an `earlier` pass need no second run.
        """
        _, _, frames, height, _ = latents.shape
        if earlier is None:
            x, memory = self.run_blocks(self.patch_embedding(latents), timing, context, skip=predict_from)
        else:
            x, memory = self._run_future(latents, timing, context, earlier, keys_only=predict_from == frames)
        if predict_from == frames:
            return latents[:, :, frames:], memory
        return self.head(x, timing.embedding[:, predict_from:], height // PATCH).float(), memory

    def _run_future(
        self,
        latents: Tensor,
        timing: TimeConditioning,
        context: Iterable[KeysValues],
        earlier: Sequence[KeysValues],
        keys_only: bool,
    ) -> tuple[Tensor, list[KeysValues]]:
        """The future frames share a time, so they are one group that reads the current frame, as actions read video."""
        x = self.patch_embedding(latents[:, :, 1:])
        batch, _, size, width = x.shape
        current = [layer.first(size) for layer in earlier]
        timing = TimeConditioning(timing.embedding[:, 1:2], timing.vectors[:, 1:2], timing.rotation[:, size:])
        x, own = self.run_blocks(x.view(batch, 1, -1, width), timing, context, current, skip=int(keys_only))
        memory = [layer.before_each(future, 1) for layer, future in zip(current, own, strict=True)]
        return x.view(batch, -1, size, width), memory


class ActionExpert(Expert):
    def __init__(self, a: Architecture, text_dim: int, action_dim: int) -> None:
        super().__init__(a, a.action_width, a.action_ffn, text_dim)
        self.action_encoder = nn.Linear(action_dim, a.action_width)
        self.head = nn.Linear(a.action_width, action_dim)

    def time_conditioning(self, tau: Tensor, length: int) -> TimeConditioning:
        """For chunks of `length` actions, at τ [B, M]."""
        rotation = rope_cache([length], self.sizes.head_dim, tau.device)
        return TimeConditioning(*self.embed_time(tau), rotation.repeat(1, tau.shape[1], 1, 1))

    def forward(
        self, actions: Tensor, timing: TimeConditioning, context: Iterable[KeysValues], video: Sequence[KeysValues]
    ) -> Tensor:
        """The velocity of `actions` [B, M, K, A]."""
        x = self.action_encoder(actions.to(self.action_encoder.weight.dtype))
        x, _ = self.run_blocks(x, timing, context, video)
        return self.head(x).float()


class FutureQueries(nn.Module):
    """A learned latent value for each place of the future."""

    def __init__(self, latent_size: tuple[int, int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(LATENT_CHANNELS, LATENT_FRAMES - 1, *latent_size))

    def forward(self, zeros: Tensor) -> Tensor:
        return zeros + self.weight


class WorldActionModel(nn.Module):
    """Build it on the meta device: its weights come from `weights.py` and `initial.py`, never from here."""

    def __init__(
        self, architecture: Architecture, text_dim: int, action_dim: int, state_dim: int, latent_size: tuple[int, int]
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.sees_future = architecture.row.sees_future
        self.video = VideoExpert(architecture, text_dim)
        self.action = ActionExpert(architecture, text_dim, action_dim)
        self.proprio_encoder = nn.Linear(state_dim, text_dim) if state_dim else None
        self.future_queries = FutureQueries(latent_size) if architecture.future == "queries" else None

    @classmethod
    def on_meta(cls, spec: ModelSpec) -> "WorldActionModel":
        inputs = spec.inputs
        with torch.device("meta"):
            return cls(spec.architecture, inputs.text_dim, inputs.action_dim, inputs.state_dim, inputs.latent_size)

    def context(self, conditions: Conditions) -> Context:
        dtype = self.action.head.weight.dtype
        rows = conditions.text.to(dtype)
        state_row = torch.zeros_like(conditions.text_index[:, 0])  # the zero row, for a sample with no state
        if self.proprio_encoder is not None:
            own_row = rows.shape[0] + torch.arange(state_row.shape[0], device=rows.device)
            state_row = torch.where(conditions.has_state, own_row, state_row)
            rows = torch.cat([rows, self.proprio_encoder(conditions.state.to(dtype))])
        return Context(rows, torch.cat([conditions.text_index, state_row[:, None]], 1))

    def context_kv(self, context: Context) -> list[KeysValues]:
        """The context's keys and values for each video layer, and then for each action layer."""
        return [*self.video.context_kv(context), *self.action.context_kv(context)]

    def seen_by_actions(self, memory: list[KeysValues], frames: int) -> list[KeysValues]:
        return memory if self.sees_future else [layer.first(layer.keys.shape[1] // frames) for layer in memory]

    def read_filled(self, latents: Tensor, at_one: TimeConditioning, context: Iterable[KeysValues]) -> list[KeysValues]:
        """The keys and values of a pass at τ = 1, with zeros or learned queries in place of the future."""
        future = torch.zeros_like(latents[:, :, 1:])
        filled = torch.cat([latents[:, :, :1], self.future_queries(future) if self.future_queries else future], 2)
        return self.video(filled, at_one, context, predict_from=filled.shape[2])[1]

    def forward(
        self, latents: Tensor, actions: Tensor, tau_video: Tensor, tau_action: Tensor, conditions: Conditions
    ) -> tuple[Tensor, Tensor]:
        """The velocities of the future frames [B, C, T - 1, H, W] and of the actions [B, M, K, A]."""
        context = self.context(conditions)
        timing = self.video.time_conditioning(tau_video, latents.shape)
        video_velocity, memory = self.video(latents, timing, self.video.context_kv(context), predict_from=1)
        if self.architecture.future != "noise":
            at_one = self.video.time_conditioning(torch.ones_like(tau_video), latents.shape)
            memory = self.read_filled(latents, at_one, self.video.context_kv(context))
        memory = self.seen_by_actions(memory, latents.shape[2])
        timing = self.action.time_conditioning(tau_action, actions.shape[2])
        return video_velocity, self.action(actions, timing, self.action.context_kv(context), memory)
