"""The transformer block of both experts, which is Wan2.2's DiT block. Shape letters are in batch.py.

Attribute names such as `norm3` and `ffn` are those of the released checkpoints.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from wamkit.pipeline.model.attention import KeysValues, apply_rope, attend

EPS = 1e-6

AttentionFunction = Callable[[Tensor, KeysValues], Tensor]


class BlockSizes(NamedTuple):
    """The sizes of one expert's blocks. Both experts have the same heads, so that one can attend to the other."""

    width: int  # D
    ffn: int  # the width inside the feed-forward network
    heads: int  # h
    head_dim: int  # d

    @property
    def inner_dim(self) -> int:
        """h·d, the width of the queries, the keys and the values."""
        return self.heads * self.head_dim


def recompute[T](function: Callable[..., T], *inputs: Any) -> T:
    """Returns `function(*inputs)`. Compiled code does not keep the result for the backward pass, but computes it again.

    Use it for results that are large and cheap. Uncompiled code simply calls the function.
    """
    if torch.compiler.is_compiling() and torch.is_grad_enabled():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


def add_product(base: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Returns `base + first * second`, from one kernel."""
    if torch.compiler.is_compiling() and torch.is_grad_enabled():
        # The gradient of `addcmul` scales each factor by 1, and the compiler would launch a kernel to keep the result.
        return base + first * second
    return torch.addcmul(base, first, second)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Returns the adaptive layer norm (adaLN) of `x`: LayerNorm(x) · (1 + scale) + shift."""
    return add_product(shift, F.layer_norm(x, x.shape[-1:], eps=EPS), 1 + scale)


class QKNorm(nn.Module):
    """The RMS norm of queries or keys. As in Wan2.2, it is taken across all heads together."""

    def __init__(self, sizes: BlockSizes) -> None:
        super().__init__()
        self.head_dim = sizes.head_dim
        self.inner_dim = sizes.inner_dim
        self.weight = nn.Parameter(torch.empty(sizes.inner_dim))

    def mean_square(self, x: Tensor) -> Tensor:
        """Returns the mean square [..., 1] of `x`. Tensor parallelism overrides it, to include other ranks' heads."""
        return (x * x).mean(-1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        """Normalises `x` [..., h·d] and splits it into heads. Returns float32 [..., h, d]."""
        x = x.float()
        return (x * torch.rsqrt(self.mean_square(x) + EPS) * self.weight).unflatten(-1, (-1, self.head_dim))


class CrossAttentionKV(nn.Module):
    """Projects the context, which is the instruction and the state, to one layer's cross-attention keys and values.

    It stands apart from the block, so that a sampler can run it once for all steps, and a block's shapes never vary.
    """

    def __init__(self, sizes: BlockSizes) -> None:
        super().__init__()
        self.kv = nn.Linear(sizes.width, 2 * sizes.inner_dim)
        self.norm_k = QKNorm(sizes)

    def forward(self, rows: Tensor, index: Tensor) -> KeysValues:
        """Projects the distinct `rows` [R, D] once, and looks up `index` [B, L + 1]. Returns [B, L + 1, h, d]."""
        k, v = self.kv(rows).chunk(2, -1)
        k = self.norm_k(k)
        # The lookup is in float32, because the gradients of a thousand padding positions are summed into one row.
        tables = (k.flatten(1), v.float())
        return KeysValues(*(F.embedding(index, table).to(rows.dtype).unflatten(-1, k.shape[1:]) for table in tables))


class SelfAttention(nn.Module):
    """Holds the weights of self-attention. `Block` decides which tokens attend to which."""

    def __init__(self, sizes: BlockSizes) -> None:
        super().__init__()
        self.qkv = nn.Linear(sizes.width, 3 * sizes.inner_dim)
        self.norm_q = QKNorm(sizes)
        self.norm_k = QKNorm(sizes)
        self.o = nn.Linear(sizes.inner_dim, sizes.width)

    def project(self, x: Tensor, rope: Tensor) -> tuple[Tensor, KeysValues]:
        """Projects `x` [B, G, N, D] to queries [B, G·N, h·d], and to finished keys and values [B, G·N, h, d].

        The queries are neither normalised nor rotated yet, since the last layer may not need them.
        """
        q, k, v = self.qkv(x.flatten(1, 2)).chunk(3, -1)
        k = apply_rope(self.norm_k(k), rope).to(v.dtype)
        return q, KeysValues(k, v.view_as(k))


class CrossAttention(nn.Module):
    """Attention from the tokens to the context, whose keys and values come from `CrossAttentionKV`."""

    def __init__(self, sizes: BlockSizes) -> None:
        super().__init__()
        self.q = nn.Linear(sizes.width, sizes.inner_dim)
        self.norm_q = QKNorm(sizes)
        self.o = nn.Linear(sizes.inner_dim, sizes.width)

    def forward(self, x: Tensor, context_kv: KeysValues, attend: AttentionFunction) -> Tensor:
        """Attends from `x` [B, G, N, D] to `context_kv` with the function `attend`. Returns [B, G, N, D]."""
        q = self.norm_q(self.q(x.flatten(1, 2))).to(x.dtype)
        return self.o(attend(q, context_kv)).view_as(x)


class Block(nn.Module):
    """One transformer layer: self-attention, cross-attention to the context, and a feed-forward network.

    Its tokens come in G groups, each with one noise level. In the video expert a group is a latent frame: the current
    frame attends only to itself, and the future frames attend to all frames. In the action expert a group is a chunk,
    which attends to the video's keys and values and to itself.

    Attributes:
        is_attended_to: Whether other passes attend to this block's keys and values. If not, they carry no gradient.
    """

    def __init__(self, sizes: BlockSizes) -> None:
        super().__init__()
        self.is_attended_to = True
        self.attend: AttentionFunction = attend  # `use_attention` may choose another.
        self.modulation = nn.Parameter(torch.empty(1, 6, sizes.width))
        self.self_attn = SelfAttention(sizes)
        self.norm3 = nn.LayerNorm(sizes.width, eps=EPS)
        self.cross_attn = CrossAttention(sizes)
        self.ffn = nn.Sequential(nn.Linear(sizes.width, sizes.ffn), nn.GELU("tanh"), nn.Linear(sizes.ffn, sizes.width))

    def forward(
        self,
        x: Tensor,
        time_modulation: Tensor,
        rope: Tensor,
        context_kv: KeysValues,
        video_kv: KeysValues | None,
        kv_only_groups: int,
        is_prefix: Tensor | None = None,
    ) -> tuple[Tensor, KeysValues]:
        """Runs the layer.

        Args:
            x: The tokens [B, G, N, D].
            time_modulation: Each group's shift, scale and gate [B, G, 6, D], for self-attention and then for `ffn`.
            rope: The rotations of the G·N tokens, from `rope_cache`.
            context_kv: This layer's keys and values of the instruction and the state.
            video_kv: This layer's keys and values of video tokens from another pass, to which every group attends
                beside itself. With None, the groups are the frames of a video.
            kv_only_groups: How many leading groups are needed only for their keys and values, and skip the rest.
            is_prefix: Which tokens [B, N] of every group are clean. With it, `time_modulation` is [B, 1 + G, 6, D],
                and begins with the vectors of those tokens.

        Returns:
            The new tokens [B, G - kv_only_groups, N, D], and the keys and values [B, G·N, h, d] of all groups.
        """
        _, groups, tokens, _ = x.shape
        vectors = (time_modulation + self.modulation)[:, :, :, None]  # [B, G, 6, 1, D]
        if is_prefix is not None:
            vectors = torch.where(is_prefix[:, None, None, :, None], vectors[:, :1], vectors[:, 1:])
        attn_shift, attn_scale, *later_vectors = vectors.unbind(2)
        q, kv = self.self_attn.project(modulate(x, attn_shift, attn_scale), rope)
        if kv_only_groups:
            x = x[:, kv_only_groups:]
            later_vectors = [vector[:, kv_only_groups:] for vector in later_vectors]
        if kv_only_groups == groups:
            return x, kv
        attn_gate, ffn_shift, ffn_scale, ffn_gate = later_vectors

        q = apply_rope(self.self_attn.norm_q(q), rope).to(q.dtype)
        if video_kv is None:
            attended = self._attend_within_video(q, kv, tokens, with_current=not kv_only_groups)
        else:
            attended = self._attend_to_video(q, kv, video_kv, groups)
        x = add_product(x, attn_gate, self.self_attn.o(attended).view_as(x))

        x = x + self.cross_attn(self.norm3(x), context_kv, self.attend)

        up, gelu, down = self.ffn
        hidden = recompute(gelu, up(recompute(modulate, x, ffn_shift, ffn_scale)))
        x = add_product(x, ffn_gate, down(hidden))
        # Compiled code would make a gradient of zeros for an output that nothing uses, and read it.
        return x, kv if self.is_attended_to else KeysValues(kv.keys.detach(), kv.values.detach())

    def _attend_within_video(self, q: Tensor, kv: KeysValues, frame_tokens: int, with_current: bool) -> Tensor:
        """Lets the future frames attend to all frames, and the current frame, if it is wanted, to itself."""
        future_tokens = q.shape[1] - frame_tokens
        if not future_tokens:
            return self.attend(q, kv)
        current_q, future_q = q.split([frame_tokens, future_tokens], 1)
        future = self.attend(future_q, kv)
        if not with_current:
            return future
        return torch.cat([self.attend(current_q, kv.prefix(frame_tokens)), future], 1)

    def _attend_to_video(self, q: Tensor, kv: KeysValues, video_kv: KeysValues, groups: int) -> Tensor:
        """Lets each group attend to `video_kv` and to itself, but to no other group."""
        # Each draw of action noise needs its own copy of the video's keys and values, which is too much to keep.
        joined = recompute(video_kv.prepend_to, kv, groups) if groups > 1 else video_kv.prepend_to(kv, groups)
        return self.attend(q.reshape(-1, q.shape[1] // groups, *q.shape[2:]), joined)
