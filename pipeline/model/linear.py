"""The model's linear layer. It is PyTorch's, except for bf16 on a CPU that has no bf16 units."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Without them, PyTorch multiplies bf16 with plain loops, up to fifty times slower than float32.
CPU_MULTIPLIES_BF16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
FEW_ROWS = 16  # For fewer, widening the weight takes longer than those loops.
SLICE = 2**20  # values of a weight that are widened at once, so that they stay in the cache


def lacks_units(x: Tensor) -> bool:
    """Whether products of `x` are faster in float32. Compiled code and fake tensors keep those that a GPU runs."""
    if CPU_MULTIPLIES_BF16 or torch.compiler.is_compiling():
        return False
    return x.dtype == torch.bfloat16 and x.is_cpu and type(x) is Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_plain = type(weight) is nn.Parameter  # An FP8 weight has a product of its own.
    if is_plain and lacks_units(x) and x.numel() >= FEW_ROWS * x.shape[-1]:
        return Widened.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Widened(torch.autograd.Function):
    """What bf16 units compute: exact products, summed in float32 and rounded once. No float32 copy is kept."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        wide, result = rows.float(), rows.new_empty(len(rows), len(weight))
        for some in _slices(weight):
            result[:, some] = F.linear(wide, weight[some].float(), None if bias is None else bias[some].float())
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (rows, weight) = gradients, ctx.saved_tensors
        wide, needed = rows.float(), ctx.needs_input_grad
        of_rows, of_weight = torch.zeros_like(wide), torch.empty_like(weight) if needed[1] else None
        for some in _slices(weight):
            part = gradient[:, some].float()
            if needed[0]:
                of_rows.addmm_(part, weight[some].float())
            if of_weight is not None:
                of_weight[some] = part.T @ wide
        return of_rows.to(rows.dtype), of_weight, gradient.sum(0) if needed[2] else None


def _slices(weight: Tensor) -> list[slice]:
    size = max(256, SLICE // weight.shape[1])
    return [slice(start, start + size) for start in range(0, len(weight), size)]
