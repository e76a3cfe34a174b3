"""Linear layers for a few rows, whose time is that of reading the weights. These may be stored in FP8."""

import math
from typing import Any, NamedTuple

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
def product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """Waits for `x`, and returns the outputs `n` of its rows `m` as [n, m], over this program's `SPAN` inputs."""
    first = tl.program_id(1) * SPAN
    k = first + tl.arange(0, BLOCK_K)
    if OVERLAP:
        prefetch(weight + n * K + first, (n >= 0) & (tl.program_id(2) == 0), SPAN)
    if scales is not None:
        scale = tl.load(scales + n)
    wait_for_inputs(OVERLAP)

    # The product is transposed, since Hopper's matrix units want 64 rows, which only the weights have.
    total = tl.zeros((n.shape[0], m.shape[0]), tl.float32)
    for start in range(0, SPAN, BLOCK_K):
        weights = tl.load(weight + n[:, None] * K + k[None, :] + start, eviction_policy="evict_first")
        inputs = tl.load(x + m[None, :] * K + k[:, None] + start, m[None, :] < rows, 0.0)
        if not OVERLAP:  # Before Hopper, Triton 3.6 cannot convert FP8 to bf16 directly.
            weights = weights.to(tl.float32)
        total = tl.dot(weights.to(inputs.dtype), inputs, total)
    if scales is not None:
        total *= scale[:, None]
    return total


@triton.jit
def store_with_squares(
    total: tl.tensor, out: tl.tensor, squares: tl.tensor, m: tl.tensor, n: tl.tensor, rows: tl.tensor, N: tl.constexpr
) -> None:
    """Stores a result of `product`, and each row's sum of squares unless `squares` is None."""
    if squares is not None:
        tl.store(squares + m * (N // n.shape[0]) + tl.program_id(0), tl.sum(total * total, 0), m < rows)
    tl.store(out + (tl.program_id(1) * rows + m[None, :]) * N + n[:, None], total, m[None, :] < rows)


@triton.jit
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,
    GELU: tl.constexpr,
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
    offset = tl.where(tl.program_id(1) == 0, tl.load(bias + n), 0).to(tl.float32)
    total = product(x, weight, scales, m, n, rows, K, SPAN, BLOCK_K, OVERLAP) + offset[:, None]
    if GELU:
        total = gelu(total)
    store_with_squares(total, out, squares, m, n, rows, N)


def stored_weight(layer: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """Returns the values of `layer`'s weight, and if torchao has quantized it, each output's scale."""
    return getattr(layer.weight, "qdata", layer.weight), getattr(layer.weight, "scale", None)


def launch(kernel: Any, x: Tensor, layer: nn.Linear, tiling: LinearTiling, *arguments: Any, splits: int = 1) -> None:
    """Runs a `kernel` that calls `product`. Its own `arguments` come between the weight's and the sizes."""
    outputs = layer.out_features
    inputs = layer.in_features
    kernel[(outputs // tiling.outputs, splits, triton.cdiv(len(x), BLOCK_ROWS))](
        x, *stored_weight(layer), *arguments,
        len(x), outputs, inputs, inputs // splits, BLOCK_ROWS, tiling.outputs, tiling.inputs,
        num_stages=tiling.stages, **launch_options(x.device),
    )  # fmt: skip


def empty_with_squares(x: Tensor, layer: nn.Linear, tiling: LinearTiling) -> tuple[Tensor, Tensor]:
    """Returns the two tensors that `store_with_squares` fills."""
    squares = x.new_empty(len(x), layer.out_features // tiling.outputs, dtype=torch.float32)
    return x.new_empty(len(x), layer.out_features), squares


def linear_with_squares(x: Tensor, layer: nn.Linear, tiling: LinearTiling) -> tuple[Tensor, Tensor]:
    """Returns `layer(x)` for the rows `x`, and for an RMS norm the sum of its squares in each tile [rows, tiles]."""
    out, squares = empty_with_squares(x, layer, tiling)
    launch(_linear, x, layer, tiling, layer.bias, out, squares, False)
    return out, squares


def linear_gelu(x: Tensor, layer: nn.Linear, tiling: LinearTiling) -> Tensor:
    """Returns `GELU(layer(x))` for the rows `x`."""
    out = x.new_empty(len(x), layer.out_features)
    launch(_linear, x, layer, tiling, layer.bias, out, None, True)
    return out


def linear_in_parts(x: Tensor, layer: nn.Linear, tiling: LinearTiling) -> Tensor:
    """Returns float32 parts [splits, rows, outputs] whose sum is `layer(x)`.

    The next kernel adds them up. Atomic additions would make a seed's actions differ from call to call.
    """
    splits = math.gcd(tiling.splits, layer.in_features // tiling.inputs)
    parts = x.new_empty(splits, len(x), layer.out_features, dtype=torch.float32)
    launch(_linear, x, layer, tiling, layer.bias, parts, None, False, splits=splits)
    return parts
