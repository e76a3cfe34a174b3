"""Makes linear layers and attention cost nothing, in any model, so that all else can be timed. Results mean nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch
from torch.nn import functional as F

from wamkit.pipeline.model import linear


@cache
def _ready(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


class Skipped(torch.autograd.Function):
    """The result and the gradient of each input are ready tensors of the right shapes."""

    @staticmethod
    def forward(ctx, shape, *inputs):
        ctx.kinds = [(x.shape, x.dtype, x.device) for x in inputs]
        return _ready(shape, *ctx.kinds[0][1:]).detach()

    @staticmethod
    def backward(ctx, _):
        return None, *(_ready(*kind).detach() for kind in ctx.kinds)


def _linear(x, weight, bias=None):
    # The weights get no gradient, so the graph must begin at the inputs.
    return Skipped.apply((*x.shape[:-1], len(weight)), x if x.requires_grad else x.detach().requires_grad_())


def _patches(x, weight, bias, stride, *_):
    """Fast-WAM's patch embedding, which is a linear layer in ours."""
    cells = (size // step for size, step in zip(x.shape[2:], stride, strict=True))
    return Skipped.apply((len(x), len(weight), *cells), x.detach().requires_grad_())


def _attention(q, k, v, **_):
    # The kernels take and give tokens before heads in memory.
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return Skipped.apply(q.shape, q, k, v).transpose(1, 2)


@contextmanager
def without_products() -> Iterator[None]:
    with (
        patch.multiple(F, linear=_linear, conv3d=_patches, scaled_dot_product_attention=_attention),
        patch.object(linear, "CPU_MULTIPLIES_BF16", True),
    ):
        yield
