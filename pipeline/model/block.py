"""The one transformer block of both experts. Shape letters are in batch.py."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from wamkit.pipeline.model.attention import KeysValues, apply_rope, attend

EPS = 1e-6

T = TypeVar("T")


class Sizes(NamedTuple):
    width: int
    ffn: int
    heads: int
    head_dim: int

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim


def recompute(cheap: Callable[..., T], *inputs: Any) -> T:
    """Tells the compiler not to keep this large result for the backward pass, but to make it again there."""
    if torch.compiler.is_compiling() and torch.is_grad_enabled():
        return checkpoint(cheap, *inputs, use_reentrant=False)
    return cheap(*inputs)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=EPS), 1 + scale)


class QKNorm(nn.Module):
    """RMS norm across all heads together: [..., h·d] → float32 [..., h, d]."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head_dim, self.inner_dim = sizes.head_dim, sizes.inner
        self.weight = nn.Parameter(torch.empty(sizes.inner))

    def mean_square(self, x: Tensor) -> Tensor:
        return (x * x).mean(-1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return (x * torch.rsqrt(self.mean_square(x) + EPS) * self.weight).unflatten(-1, (-1, self.head_dim))


class CrossAttentionKV(nn.Module):
    """One layer's keys and values of the context.

    It stands apart from the block so that a sampler runs it once for all steps, and a block's shapes never vary.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.kv = nn.Linear(sizes.width, 2 * sizes.inner)
        self.norm_k = QKNorm(sizes)

    def forward(self, rows: Tensor, index: Tensor) -> KeysValues:
        """Distinct `rows` [R, D] are projected once, then spread to the positions `index` [B, L + 1]."""
        k, v = self.kv(rows).chunk(2, -1)
        k = self.norm_k(k)
        # Spread in float32: the gradients of a thousand padding positions are summed into one row.
        spread = (F.embedding(index, t).to(rows.dtype).unflatten(-1, k.shape[1:]) for t in (k.flatten(1), v.float()))
        return KeysValues(*spread)


class SelfAttention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.qkv = nn.Linear(sizes.width, 3 * sizes.inner)
        self.norm_q, self.norm_k = QKNorm(sizes), QKNorm(sizes)
        self.o = nn.Linear(sizes.inner, sizes.width)

    def project(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, KeysValues]:
        """The queries are left raw, since the last layer may not need them."""
        q, k, v = self.qkv(x.flatten(1, 2)).chunk(3, -1)
        k = apply_rope(self.norm_k(k), rotation).to(v.dtype)
        return q, KeysValues(k, v.view_as(k))


class CrossAttention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.q = nn.Linear(sizes.width, sizes.inner)
        self.norm_q = QKNorm(sizes)
        self.o = nn.Linear(sizes.inner, sizes.width)

    def forward(self, x: Tensor, context: KeysValues, attend: Callable[[Tensor, KeysValues], Tensor]) -> Tensor:
        q = self.norm_q(self.q(x.flatten(1, 2))).to(x.dtype)
        return self.o(attend(q, context)).view_as(x)


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.attend: Callable[[Tensor, KeysValues], Tensor] = attend  # `use_attention` chooses another
        self.modulation = nn.Parameter(torch.empty(1, 6, sizes.width))
        self.self_attn = SelfAttention(sizes)
        self.norm3 = nn.LayerNorm(sizes.width, eps=EPS)
        self.cross_attn = CrossAttention(sizes)
        self.ffn = nn.Sequential(nn.Linear(sizes.width, sizes.ffn), nn.GELU("tanh"), nn.Linear(sizes.ffn, sizes.width))

    def forward(
        self, x: Tensor, time: Tensor, rotation: Tensor, context: KeysValues, video: KeysValues | None, skip: int
    ) -> tuple[Tensor, KeysValues]:
        """Returns the tokens, and their keys and values.

        `x` is [B, G, N, D] and `time` [B, G, 6, D]: a group is a latent frame, or an action chunk. A chunk reads
        `video` and itself. The first frame reads itself, and later frames read all frames. The first `skip` groups
        give only keys and values, and are left out of the returned tokens.
        """
        _, groups, size, _ = x.shape
        shift1, scale1, *later = (time + self.modulation)[:, :, :, None].unbind(2)
        q, own = self.self_attn.project(modulate(x, shift1, scale1), rotation)
        if skip:
            x, later = x[:, skip:], [vector[:, skip:] for vector in later]
        if skip == groups:
            return x, own

        q = apply_rope(self.self_attn.norm_q(q), rotation).to(q.dtype)
        if video is not None:
            # Each draw of action noise needs a copy of the video's keys and values, which is too much to keep.
            memory = recompute(video.before_each, own, groups) if groups > 1 else video.before_each(own, groups)
            read = self.attend(q.reshape(-1, size, *q.shape[2:]), memory)
        elif groups == 1:
            read = self.attend(q, own)
        else:
            current, future = q.split([size, (groups - 1) * size], 1)
            read = self.attend(future, own)
            if not skip:
                read = torch.cat([self.attend(current, own.first(size)), read], 1)

        gate1, shift2, scale2, gate2 = later
        x = torch.addcmul(x, gate1, self.self_attn.o(read).view_as(x))
        x = x + self.cross_attn(self.norm3(x), context, self.attend)
        up, gelu, down = self.ffn
        return torch.addcmul(x, gate2, down(recompute(gelu, up(recompute(modulate, x, shift2, scale2))))), own
