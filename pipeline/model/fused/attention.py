"""Flash attention that reads its keys and values where they lie, so nothing is joined or copied for it.

Shape letters are in ../batch.py.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.fused.norm import finish_heads
from wamkit.pipeline.model.fused.overlap import launch_options, prefetch, wait_for_inputs


class AttentionTiling(NamedTuple):
    """How many queries a program takes, and how many keys at a time. Triton loads `stages` blocks of keys ahead."""

    queries: int
    keys: int
    stages: int


class Projection(NamedTuple):
    """What a layer's tokens were projected to. Unless `squares` is None, attention has to normalise and rotate it."""

    heads: Tensor  # [B, G·N, P, h, d]; the P parts are the queries alone, or the queries, keys and values
    squares: Tensor | None  # [B·G·N, P·tiles]; the sum of the squares in each tile of each part
    weights: list[Tensor]  # of the queries' `QKNorm`, and then of the keys'
    rope: Tensor | None


@triton.jit
def _load_heads(
    heads: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    rope: tl.tensor,
    token: tl.tensor,
    part: tl.constexpr,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Returns this program's head [n, d] of one `part` of each `token` [n], finished if `squares` is given."""
    # Tokens past the end repeat the last one, and the caller masks them.
    position = tl.minimum(token, TOKENS - 1)[:, None]
    row = (tl.program_id(2) * TOKENS + position) * PARTS + part
    channel = tl.program_id(0) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    x = tl.load(heads + row * HEADS * HEAD_DIM + channel)
    if squares is not None:
        tile = tl.arange(0, triton.next_power_of_2(TILES))[None, :]
        sums = tl.load(squares + row * TILES + tile, tile < TILES, 0.0)
        weights = tl.load(weight + channel)
        mean_square = tl.sum(sums, 1, keep_dims=True) / (HEADS * HEAD_DIM)
        x = finish_heads(x.to(tl.float32), mean_square, weights, rope, position, TOKENS)
    return x.to(heads.dtype.element_ty)


@triton.jit
def _attend_to_block(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    is_visible: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes one step of the online softmax. Returns the highest score so far, and the sums of weights and of values."""
    scores = tl.where(is_visible, tl.dot(q, tl.trans(k)) * SCALE, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
    return new_peak, mass, total


@triton.jit
def _attend(
    heads: tl.tensor,
    squares: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    rope: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    key_sample_stride: tl.tensor,
    key_stride: tl.tensor,
    value_sample_stride: tl.tensor,
    value_stride: tl.tensor,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILES: tl.constexpr,
    FRAME: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_OWN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    query = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    sample = tl.program_id(2)
    channel = tl.arange(0, HEAD_DIM)[None, :]
    if KEYS:
        keys += sample * key_sample_stride + head * HEAD_DIM
        values += sample * value_sample_stride + head * HEAD_DIM
        if OVERLAP:
            every_key = tl.arange(0, triton.next_power_of_2(KEYS))
            is_wanted = (every_key < KEYS) & (tl.program_id(1) == 0)
            prefetch(keys + every_key * key_stride, is_wanted, HEAD_DIM)
            prefetch(values + every_key * value_stride, is_wanted, HEAD_DIM)
    wait_for_inputs(OVERLAP)

    q = _load_heads(heads, squares, q_weight, rope, query, 0, TOKENS, PARTS, HEADS, HEAD_DIM, TILES)
    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_Q,), tl.float32)
    total = tl.zeros((BLOCK_Q, HEAD_DIM), tl.float32)
    if PARTS > 1:
        visible_tokens = tl.where(query < FRAME, FRAME, TOKENS)[:, None]
        for start in range(0, TOKENS, BLOCK_OWN):
            token = start + tl.arange(0, BLOCK_OWN)
            own_v = _load_heads(heads, None, None, None, token, 2, TOKENS, PARTS, HEADS, HEAD_DIM, TILES)
            own_k = _load_heads(heads, squares, k_weight, rope, token, 1, TOKENS, PARTS, HEADS, HEAD_DIM, TILES)
            is_visible = token[None, :] < visible_tokens
            peak, mass, total = _attend_to_block(q, own_k, own_v, is_visible, peak, mass, total, SCALE)
    if KEYS:
        for start in range(0, KEYS, BLOCK_K):
            key = start + tl.arange(0, BLOCK_K)
            k = tl.load(keys + key[:, None] * key_stride + channel, key[:, None] < KEYS, 0.0)
            v = tl.load(values + key[:, None] * value_stride + channel, key[:, None] < KEYS, 0.0)
            peak, mass, total = _attend_to_block(q, k, v, key[None, :] < KEYS, peak, mass, total, SCALE)
    row = sample * TOKENS + query[:, None]
    tl.store(out + (row * HEADS + head) * HEAD_DIM + channel, total / mass[:, None], query[:, None] < TOKENS)


def attend_fused(own: Projection, other: KeysValues | None, frame_tokens: int, tiling: AttentionTiling) -> Tensor:
    """Attends from the queries in `own` to its keys and values, if it has any, and to all of `other`.

    Args:
        own: The projected tokens.
        other: The keys and values of the context or of another pass. A token's heads must lie side by side.
        frame_tokens: The size of the first group of `own`, which attends to no later group.
        tiling: How the work is cut up.

    Returns:
        [B·G·N, h·d].
    """
    batch, tokens, parts, heads, head_dim = own.heads.shape
    out = own.heads.new_empty(batch * tokens, heads * head_dim)
    tiles = 1 if own.squares is None else own.squares.shape[1] // parts
    keys, values = other or (None, None)
    key_count = other.keys.shape[1] if other else 0
    strides = (*other.keys.stride()[:2], *other.values.stride()[:2]) if other else (0, 0, 0, 0)
    scale = math.log2(math.e) / math.sqrt(head_dim)  # The kernel takes powers of 2, which are faster.
    own_block = min(tiling.keys, max(16, triton.next_power_of_2(tokens)))
    _attend[(heads, triton.cdiv(tokens, tiling.queries), batch)](
        own.heads, own.squares, own.weights[0], own.weights[-1], own.rope, keys, values, out, *strides,
        tokens, parts, heads, head_dim, tiles, frame_tokens, key_count, scale, tiling.queries, tiling.keys, own_block,
        num_stages=tiling.stages, **launch_options(out.device),
    )  # fmt: skip
    return out
