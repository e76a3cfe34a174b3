"""Dense attention and rotary positions. No mask is ever built, since one would rule out the flash kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class KeysValues(NamedTuple):
    keys: Tensor  # [B, N, h, d]
    values: Tensor  # [B, N, h, d]

    def first(self, count: int) -> "KeysValues":
        return KeysValues(self.keys[:, :count], self.values[:, :count])

    def before_each(self, own: "KeysValues", groups: int) -> "KeysValues":
        """[B·G, N + n, h, d]: these, followed by one of the G groups of n in `own`."""
        pairs = (
            (shared[:, None].expand(-1, groups, -1, -1, -1), mine.unflatten(1, (groups, -1)))
            for shared, mine in zip(self, own, strict=True)
        )
        return KeysValues(*(torch.cat(pair, 2).flatten(0, 1) for pair in pairs))


def attend(queries: Tensor, memory: KeysValues) -> Tensor:
    """[B, N, h, d] → [B, N, h·d]. Every query reads every key, with the kernel that PyTorch chooses."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (queries, *memory))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def frequencies(count: int, device: torch.device) -> Tensor:
    return 10000 ** (torch.arange(count, dtype=torch.float64, device=device) / -count)


def rope_cache(grid: Sequence[int], head_dim: int, device: torch.device) -> Tensor:
    """[2, N, 1, d]: what multiplies a channel, and what multiplies its partner, at each point of the grid.

    It is no buffer, because casting the model to bf16 would cast a buffer too.
    """
    part = head_dim // len(grid)
    sizes = [head_dim - part * (len(grid) - 1)] + [part] * (len(grid) - 1)
    positions = torch.meshgrid(*(torch.arange(count, device=device) for count in grid), indexing="ij")
    angles = torch.cat(
        [axis.reshape(-1, 1) * frequencies(size // 2, device) for axis, size in zip(positions, sizes, strict=True)], 1
    )
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)]).float().flatten(2)[:, :, None]


def apply_rope(x: Tensor, table: Tensor) -> Tensor:
    """Turns channels (2j, 2j+1) of float32 [B, N, h, d] as complex numbers."""
    pairs = x.unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        # The compiler has no complex numbers, and fuses this into the norm before it.
        return x * table[0] + pairs.flip(-1).flatten(-2) * table[1]
    turns = torch.complex(table[0, ..., 1::2], table[1, ..., 1::2])
    return torch.view_as_real(torch.view_as_complex(pairs) * turns).flatten(-2)
