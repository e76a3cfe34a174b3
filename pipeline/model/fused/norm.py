"""The norms of a block, each fused with the cheap work around it. Shape letters are in ../batch.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wamkit.pipeline.model import block
from wamkit.pipeline.model.fused.overlap import launch_options, wait_for_inputs

EPS = tl.constexpr(block.EPS)


@triton.jit
def _add_and_norm(
    stream: tl.tensor,
    update: tl.tensor,
    gate: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    is_prefix: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    G: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    PARTS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    NORM_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    group = row // N % G
    column = tl.arange(0, triton.next_power_of_2(D))
    is_column = column < D
    wait_for_inputs(OVERLAP)
    if is_prefix is not None:
        group = tl.where(tl.load(is_prefix + row), 0, 1)

    # All loads come before the first store, so that they are in flight together.
    x = tl.load(stream + row * D + column, is_column, 0.0)
    if scale is not None:
        scales = tl.load(scale + group * NORM_STRIDE + column, is_column, 0.0).to(tl.float32)
        shifts = tl.load(shift + group * NORM_STRIDE + column, is_column, 0.0).to(tl.float32)
    if update is not None:
        total = tl.zeros_like(x)
        for part in tl.static_range(PARTS):
            total += tl.load(update + (part * rows + row) * D + column, is_column, 0.0)
        if gate is not None:
            total *= tl.load(gate + group * GATE_STRIDE + column, is_column, 0.0)
        x += total
        tl.store(stream + row * D + column, x, is_column)
    if scale is not None:
        centred = tl.where(is_column, x - tl.sum(x) / D, 0.0)
        x = centred * tl.rsqrt(tl.sum(centred * centred) / D + EPS) * scales + shifts
    tl.store(out + row * D + column, x, is_column)


def add_and_norm(
    stream: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    shift: Tensor | None,
    scale: Tensor | None,
    dtype: torch.dtype,
    is_prefix: Tensor | None = None,
) -> Tensor:
    """Adds gate · update to the residual stream in place, and returns LayerNorm(stream) · scale + shift.

    Args:
        stream: The float32 tokens [B, G, N, D].
        update: Parts [P, B·G·N, D] whose sum is a layer's output, or None to add nothing.
        gate: A vector for each group [G, D], or None for 1.
        shift: A vector for each group [G, D], or one for all [D].
        scale: Laid out like `shift`. With None for both, there is no norm, and the stream is only cast.
        dtype: The type of the result, which is [B·G·N, D].
        is_prefix: Which tokens [B, N] of the only group are clean. With it, the vectors are [2, D], with theirs first.
    """
    batch, groups, tokens, width = stream.shape
    rows = batch * groups * tokens
    out = stream.new_empty(rows, width, dtype=dtype)
    parts = 0 if update is None else len(update)
    # A warp with no columns of its own would read another's, while that one writes them.
    warps = min(8, triton.cdiv(triton.next_power_of_2(width), 32))
    _add_and_norm[(rows,)](
        stream, update, gate, shift, scale, is_prefix, out, rows,
        groups, tokens, width, parts, _group_stride(gate), _group_stride(scale),
        num_warps=warps, **launch_options(out.device),
    )  # fmt: skip
    return out


def _group_stride(vectors: Tensor | None) -> int:
    return 0 if vectors is None or vectors.ndim == 1 else vectors.stride(0)


@triton.jit
def finish_heads(
    x: tl.tensor, mean_square: tl.tensor, weight: tl.tensor, rope: tl.tensor, position: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """Returns float32 heads `x` [n, d] after `QKNorm`, and after `apply_rope` at `position` unless `rope` is None."""
    size: tl.constexpr = x.shape[1]
    x *= weight.to(tl.float32)
    if rope is not None:
        channel = tl.arange(0, size)[None, :]
        cos = tl.load(rope + position * size + channel)
        sin = tl.load(rope + (TOKENS + position) * size + channel)
        even, odd = tl.split(tl.reshape(x, (x.shape[0], size // 2, 2)))
        x = x * cos + tl.reshape(tl.join(odd, even), x.shape) * sin
    return x * tl.rsqrt(mean_square + EPS)


@triton.jit
def _norm_heads(
    projected: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    rope: tl.tensor,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    part = tl.program_id(1)
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    at = head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    weight = tl.load((k_weight if part == 1 else q_weight) + at, head < HEADS, 0.0)
    wait_for_inputs(OVERLAP)

    heads = projected + (row * PARTS + part) * HEADS * HEAD_DIM + at
    x = tl.load(heads, head < HEADS, 0.0).to(tl.float32)
    mean_square = tl.sum(x * x) / (HEADS * HEAD_DIM)
    tl.store(heads, finish_heads(x, mean_square, weight, rope, row % TOKENS, TOKENS), head < HEADS)


def norm_heads(projected: Tensor, weights: list[Tensor], rope: Tensor | None) -> None:
    """Normalises and rotates queries and keys in place.

    Args:
        projected: [B, G·N, P, h, d], whose P parts are the queries alone, or the queries, keys and values.
        weights: The weight of the queries' `QKNorm`, and then that of the keys' if there are keys.
        rope: The contiguous result of `rope_cache`, or None for no rotation.
    """
    batch, tokens, parts, heads, head_dim = projected.shape
    _norm_heads[(batch * tokens, len(weights))](
        projected, weights[0], weights[-1], rope, tokens, parts, heads, head_dim, **launch_options(projected.device)
    )
