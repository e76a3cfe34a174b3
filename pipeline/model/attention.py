"""Dense attention and rotary position embeddings (RoPE). Shape letters are in batch.py.

No attention mask is ever built, since a mask would rule out the flash kernels. Each group of tokens is instead given
just the keys and values that it may attend to.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class KeysValues(NamedTuple):
    """The keys and values of some tokens in one layer."""

    keys: Tensor  # [B, N, h, d]
    values: Tensor  # [B, N, h, d]

    def prefix(self, tokens: int) -> "KeysValues":
        """Returns the keys and values of the first `tokens` tokens."""
        return KeysValues(self.keys[:, :tokens], self.values[:, :tokens])

    def prepend_to(self, other: "KeysValues", groups: int) -> "KeysValues":
        """Puts these N tokens before each of the G `groups` in `other` [B, G·n, h, d]. Returns [B·G, N + n, h, d]."""
        return KeysValues(_prepend(self.keys, other.keys, groups), _prepend(self.values, other.values, groups))


def _prepend(shared: Tensor, grouped: Tensor, groups: int) -> Tensor:
    repeated = shared[:, None].expand(-1, groups, -1, -1, -1)
    return torch.cat([repeated, grouped.unflatten(1, (groups, -1))], 2).flatten(0, 1)


def attend(queries: Tensor, kv: KeysValues) -> Tensor:
    """Attends from `queries` [B, N, h, d] to all of `kv`, with the kernel that PyTorch chooses. Returns [B, N, h·d]."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (queries, *kv))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def frequencies(count: int, device: torch.device) -> Tensor:
    """Returns the float64 frequencies 10000^(−i / count) of sinusoidal embeddings, for i from 0 to `count` − 1."""
    return 10000 ** (torch.arange(count, dtype=torch.float64, device=device) / -count)


def rope_cache(grid: Sequence[int], head_dim: int, device: torch.device) -> Tensor:
    """Computes RoPE's rotations for a grid of tokens. Each axis of the grid rotates its own part of a head.

    The result is not kept in a buffer, because casting the model to bf16 would cast a buffer too.

    Args:
        grid: The number of tokens along each axis: frames, rows and columns for video, or steps for actions.
        head_dim: d, the size of a head. The first axis takes what is left after an even split.
        device: Where to make the result.

    Returns:
        Float32 [2, N, 1, d]. For each channel of each token, it holds the cosine that multiplies the channel, and the
        signed sine that multiplies the other channel of its pair.
    """
    later_sizes = [head_dim // len(grid)] * (len(grid) - 1)
    sizes = [head_dim - sum(later_sizes), *later_sizes]
    positions = torch.meshgrid(*(torch.arange(count, device=device) for count in grid), indexing="ij")
    angles = torch.cat(
        [axis.reshape(-1, 1) * frequencies(size // 2, device) for axis, size in zip(positions, sizes, strict=True)], 1
    )
    cos, sin = angles.cos(), angles.sin()
    pairs = torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)])  # [2, N, d / 2, 2]
    return pairs.float().flatten(2)[:, :, None]


def apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    """Rotates channels (2j, 2j + 1) of float32 `x` [B, N, h, d] as complex numbers, by the `rope` of `rope_cache`."""
    pairs = x.unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        # The compiler has no complex numbers, and it fuses this form into the norm before it.
        return x * rope[0] + pairs.flip(-1).flatten(-2) * rope[1]
    rotations = torch.complex(rope[0, ..., 1::2], rope[1, ..., 1::2])
    return torch.view_as_real(torch.view_as_complex(pairs) * rotations).flatten(-2)
