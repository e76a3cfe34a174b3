"""The one transformer block of both experts. Shape letters are in batch.py."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wamkit.pipeline.model.attention import KeysValues, attend, rotate

EPS = 1e-6


class Sizes(NamedTuple):
    width: int
    ffn: int
    heads: int
    head_dim: int

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=EPS), 1 + scale)


class HeadsNorm(nn.Module):
    """RMS norm across all heads together: [..., h·d] → float32 [..., h, d]."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head_dim = sizes.head_dim
        self.weight = nn.Parameter(torch.empty(sizes.inner))

    def mean_square(self, x: Tensor) -> Tensor:
        return (x * x).mean(-1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return (x * torch.rsqrt(self.mean_square(x) + EPS) * self.weight).unflatten(-1, (-1, self.head_dim))


class ContextReader(nn.Module):
    """One layer's keys and values of the context.

    It stands apart from the block so that a sampler runs it once for all steps, and a block's shapes never vary.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.kv = nn.Linear(sizes.width, 2 * sizes.inner)
        self.norm_k = HeadsNorm(sizes)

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
        self.norm_q, self.norm_k = HeadsNorm(sizes), HeadsNorm(sizes)
        self.o = nn.Linear(sizes.inner, sizes.width)

    def project(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, KeysValues]:
        q, k, v = self.qkv(x.flatten(1, 2)).chunk(3, -1)
        q, k = rotate(self.norm_q(q), rotation).to(v.dtype), rotate(self.norm_k(k), rotation).to(v.dtype)
        return q, KeysValues(k, v.view_as(k))


class CrossAttention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.q = nn.Linear(sizes.width, sizes.inner)
        self.norm_q = HeadsNorm(sizes)
        self.o = nn.Linear(sizes.inner, sizes.width)

    def forward(self, x: Tensor, context: KeysValues) -> Tensor:
        q = self.norm_q(self.q(x.flatten(1, 2))).to(x.dtype)
        return self.o(attend(q, context)).view_as(x)


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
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
        vectors = (time + self.modulation)[:, :, :, None]
        q, own = self.self_attn.project(modulate(x, vectors[:, :, 0], vectors[:, :, 1]), rotation)
        if skip:
            x, vectors = x[:, skip:], vectors[:, skip:]
        if skip == groups:
            return x, own

        if video is not None:
            read = attend(q.reshape(-1, size, *q.shape[2:]), video.before_each(own, groups))
        elif groups == 1:
            read = attend(q, own)
        else:
            current, future = q.split([size, (groups - 1) * size], 1)
            read = attend(future, own)
            if not skip:
                read = torch.cat([attend(current, own.first(size)), read], 1)

        _, _, gate1, shift2, scale2, gate2 = vectors.unbind(2)
        x = torch.addcmul(x, gate1, self.self_attn.o(read).view_as(x))
        x = x + self.cross_attn(self.norm3(x), context)
        return torch.addcmul(x, gate2, self.ffn(modulate(x, shift2, scale2))), own
