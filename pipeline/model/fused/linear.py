"""Linear layers for a few rows, whose time is that of reading the weights. These may be stored in FP8."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from wamkit.pipeline.model.fused.overlap import launch_options, prefetch, wait_for_inputs

BLOCK_ROWS = 32


class LinearTiling(NamedTuple):
    """How a product is cut up. `outputs` and `inputs` must divide the layer's sizes."""

    outputs: int  # for each program
    inputs: int  # at a time
    stages: int  # how many blocks of inputs Triton loads ahead
    splits: int = 1  # the most programs that share the inputs, so that a narrow layer still fills the GPU


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Returns the tanh form of GELU, written with ½(1 + tanh(z)) = sigmoid(2z)."""
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    split = tl.program_id(1)
    n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    k = split * SPAN + tl.arange(0, BLOCK_K)
    is_row = m < rows
    if OVERLAP:
        prefetch(weight + n * K + split * SPAN, (n < N) & (tl.program_id(2) == 0), SPAN)
    offset = tl.where(split == 0, tl.load(bias + n), 0).to(tl.float32)
    if scales is not None:
        scale = tl.load(scales + n)
    wait_for_inputs(OVERLAP)

    # The product is transposed, since Hopper's matrix units want 64 rows, which only the weights have.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, SPAN, BLOCK_K):
        weights = tl.load(weight + n[:, None] * K + k[None, :] + start, eviction_policy="evict_first")
        inputs = tl.load(x + m[None, :] * K + k[:, None] + start, is_row[None, :], 0.0)
        if not OVERLAP:  # Before Hopper, Triton 3.6 cannot convert FP8 to bf16 directly.
            weights = weights.to(tl.float32)
        total = tl.dot(weights.to(inputs.dtype), inputs, total)
    if scales is not None:
        total *= scale[:, None]
    total += offset[:, None]

    if GELU:
        total = gelu(total)
    if squares is not None:
        tl.store(squares + m * (N // BLOCK_N) + tile, tl.sum(total * total, 0), is_row)
    tl.store(out + (split * rows + m[None, :]) * N + n[:, None], total, is_row[None, :])


def _launch(x: Tensor, layer: nn.Linear, tiling: LinearTiling, out: Tensor, squares: Tensor | None, gelu: bool) -> None:
    splits, rows, outputs = out.shape
    inputs = layer.in_features
    # torchao keeps a quantized weight as `qdata`, with a `scale` for each output.
    weight = getattr(layer.weight, "qdata", layer.weight)
    scales = getattr(layer.weight, "scale", None)
    _linear[(outputs // tiling.outputs, splits, triton.cdiv(rows, BLOCK_ROWS))](
        x, weight, scales, layer.bias, out, squares, rows,
        outputs, inputs, inputs // splits, gelu, BLOCK_ROWS, tiling.outputs, tiling.inputs,
        num_stages=tiling.stages, **launch_options(x.device),
    )  # fmt: skip


def linear_with_squares(x: Tensor, layer: nn.Linear, tiling: LinearTiling) -> tuple[Tensor, Tensor]:
    """Returns `layer(x)` for the rows `x`, and for an RMS norm the sum of its squares in each tile [rows, tiles]."""
    out = x.new_empty(len(x), layer.out_features)
    squares = x.new_empty(len(x), layer.out_features // tiling.outputs, dtype=torch.float32)
    _launch(x, layer, tiling, out[None], squares, gelu=False)
    return out, squares


def linear_gelu(x: Tensor, layer: nn.Linear, tiling: LinearTiling) -> Tensor:
    """Returns `GELU(layer(x))` for the rows `x`."""
    out = x.new_empty(len(x), layer.out_features)
    _launch(x, layer, tiling, out[None], None, gelu=True)
    return out


def linear_in_parts(x: Tensor, layer: nn.Linear, tiling: LinearTiling) -> Tensor:
    """Returns float32 parts [splits, rows, outputs] whose sum is `layer(x)`.

    The next kernel adds them up. Atomic additions would make a seed's actions differ from call to call.
    """
    splits = math.gcd(tiling.splits, layer.in_features // tiling.inputs)
    parts = x.new_empty(splits, len(x), layer.out_features, dtype=torch.float32)
    _launch(x, layer, tiling, parts, None, gelu=False)
    return parts
