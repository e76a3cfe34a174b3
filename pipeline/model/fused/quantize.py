"""Multiplies many rows by FP8 weights. Each row is cast with its own scale, as torchao casts it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from wamkit.pipeline.model.fused.linear import gelu
from wamkit.pipeline.model.fused.overlap import launch_options, wait_for_inputs

FP8 = torch.float8_e4m3fn
FP8_MAX = tl.constexpr(torch.finfo(FP8).max)


@triton.jit
def _quantize_rows(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, K: tl.constexpr, GELU: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    row = tl.program_id(0)
    column = tl.arange(0, triton.next_power_of_2(K))
    wait_for_inputs(OVERLAP)

    values = tl.load(x + row * K + column, column < K, 0.0).to(tl.float32)
    if GELU:
        values = gelu(values)
    # The lower bound keeps a row of zeros from giving 0 / 0.
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / FP8_MAX
    tl.store(scales + row, scale)
    tl.store(out + row * K + column, values * (1 / scale), column < K)


def fp8_linear(x: Tensor, layer: nn.Linear, gelu_first: bool = False) -> Tensor:
    """Returns `layer(x)`, or `layer(GELU(x))`, for rows `x` and a `layer` that torchao has quantized."""
    rows, inputs = x.shape
    quantized = torch.empty_like(x, dtype=FP8)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    warps = 16 if inputs > 4096 else 4
    _quantize_rows[(rows,)](x, quantized, scales, inputs, gelu_first, num_warps=warps, **launch_options(x.device))
    weight: Any = layer.weight
    return torch._scaled_mm(
        quantized, weight.qdata.T, scales, weight.scale.T, layer.bias, out_dtype=x.dtype, use_fast_accum=True
    )
