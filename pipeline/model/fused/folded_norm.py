"""A LayerNorm that has no kernel of its own, because it is folded into the linear layers before and after it.

With a norm's weight g and bias h, W·norm(x) + b = (W·(g x) − mean · W·g) / std + W·h + b. So the layer before it writes
g x and the sums that give the mean and std, and the layer after it corrects its product with two constant vectors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from wamkit.pipeline.model.fused.linear import (
    LinearTiling,
    empty_with_squares,
    launch,
    product,
    store_with_squares,
    stored_weight,
)
from wamkit.pipeline.model.fused.norm import EPS


@triton.jit
def _linear_before_norm(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    stream: tl.tensor,
    gate: tl.tensor,
    is_prefix: tl.tensor,
    gamma: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_row = m < rows
    offset = tl.load(bias + n).to(tl.float32)
    gammas = tl.load(gamma + n).to(tl.float32)
    update = product(x, weight, scales, m, n, rows, K, SPAN, BLOCK_K, OVERLAP) + offset[:, None]

    gates = tl.load(gate + n)[:, None]
    if is_prefix is not None:
        is_clean = tl.load(is_prefix + m, is_row, False)
        gates = tl.where(is_clean[None, :], gates, tl.load(gate + GATE_STRIDE + n)[:, None])
    at = m[None, :] * N + n[:, None]
    tokens = tl.load(stream + at, is_row[None, :], 0.0) + gates * update
    own_sums = sums + m * 2 * (N // BLOCK_N) + tl.program_id(0)
    tl.store(own_sums, tl.sum(tokens, 0), is_row)
    tl.store(own_sums + N // BLOCK_N, tl.sum(tokens * tokens, 0), is_row)
    tl.store(out + at, tokens * gammas[:, None], is_row[None, :])
    tl.debug_barrier()  # Two warps may hold the same value, and both must have read it before either writes it.
    tl.store(stream + at, tokens, is_row[None, :])


@triton.jit
def _linear_after_norm(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    constants: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,
    TILES: tl.constexpr,
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    of_gamma = tl.load(constants + n)[:, None]
    offset = tl.load(constants + N + n)[:, None]
    total = product(x, weight, scales, m, n, rows, K, SPAN, BLOCK_K, OVERLAP)

    tile = tl.arange(0, triton.next_power_of_2(TILES))[None, :]
    is_sum = (m[:, None] < rows) & (tile < TILES)
    row_sums = sums + m[:, None] * 2 * TILES + tile
    mean = tl.sum(tl.load(row_sums, is_sum, 0.0), 1) / K
    variance = tl.maximum(tl.sum(tl.load(row_sums + TILES, is_sum, 0.0), 1) / K - mean * mean, 0.0)
    total = (total - mean[None, :] * of_gamma) * tl.rsqrt(variance + EPS)[None, :] + offset
    store_with_squares(total, out, squares, m, n, rows, N)


class FoldedNorm:
    """Computes `after(norm(stream += gate · before(x)))` in two kernels. The weights must not change afterwards."""

    def __init__(self, before: nn.Linear, norm: nn.LayerNorm, after: nn.Linear) -> None:
        self._before = before
        self._gamma = norm.weight
        self._after = after
        values, scales = stored_weight(after)
        weight = values.float() if scales is None else values.float() * scales
        # These are W·g and W·h + b.
        self._constants = torch.stack([(weight * norm.weight).sum(1), (weight * norm.bias).sum(1) + after.bias])

    def __call__(
        self, x: Tensor, stream: Tensor, gate: Tensor, is_prefix: Tensor | None, tilings: tuple[LinearTiling, ...]
    ) -> tuple[Tensor, Tensor]:
        """Returns what `linear_with_squares` would for the layer after the norm.

        Args:
            x: The rows for the layer before the norm.
            stream: The float32 tokens [B, 1, N, D], which are updated in place.
            gate: One vector [1, D], or with `is_prefix` two, of which the first is for the clean tokens.
            is_prefix: Which tokens [B, N] are clean.
            tilings: Those of the two layers, in order.
        """
        first, second = tilings
        width = self._before.out_features
        tiles = width // first.outputs
        scaled = x.new_empty(len(x), width)
        sums = stream.new_empty(len(x), 2, tiles)
        arguments = (self._before.bias, stream, gate, is_prefix, self._gamma, scaled, sums, gate.stride(0))
        launch(_linear_before_norm, x, self._before, first, *arguments)
        out, squares = empty_with_squares(x, self._after, second)
        launch(_linear_after_norm, scaled, self._after, second, self._constants, sums, out, squares, tiles)
        return out, squares
