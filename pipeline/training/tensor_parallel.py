"""Splits attention heads and feed-forward layers over ranks, in megatron-core's process groups.

Megatron's own linear layers are not used, because they return pairs, take only three axes and allocate when built.
Its sums are not either, because the compiler cannot trace them.
"""

import warnings
from datetime import timedelta
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wamkit.configs.errors import UserError
from wamkit.pipeline.model.block import QKNorm
from wamkit.pipeline.model.weights import WeightInfo

if not find_spec("triton"):  # torch's CUDA builds bring it, and its CPU builds do not.
    raise UserError("parallel.tensor needs Triton, which megatron-core imports; run: pip install triton")

with warnings.catch_warnings(action="ignore"):  # It warns of optional CUDA packages that we do not use.
    from megatron.core import parallel_state


def _all_reduce(x: Tensor) -> Tensor:
    """Returns the sum of `x` over the peers.

    Each peer compiles alone, and two sums that one of them swapped would silently add up the wrong tensors. So the
    compiler must see the collective itself: it keeps those in their order, as it would not an operator of our own.
    """
    total = x.clone(memory_format=torch.contiguous_format)  # Compiled code sums in place if nothing else needs `x`.
    torch.distributed.all_reduce(total, group=parallel_state.get_tensor_model_parallel_group())
    # When torch 2.11 traces an autograd function that returns a tensor which it has changed in place, that function's
    # backward pass silently gets zeros. This copy prevents that, and the compiler then drops it.
    return total.clone() if torch.compiler.is_compiling() else total


class _SumOverPeers(torch.autograd.Function):
    """Adds up the peers' shares of a value. Each then has the whole value, and so the whole gradient."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return _all_reduce(x)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class _CopyToPeers(torch.autograd.Function):
    """Marks a value that each peer uses for its own share, so that its gradient is the sum of theirs."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return _all_reduce(*gradients)


class _ColumnParallelLinear(nn.Linear):
    """A linear layer of which each rank holds some of the outputs."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_CopyToPeers.apply(input))


class _RowParallelLinear(nn.Linear):
    """A linear layer of which each rank holds some of the inputs. The bias is whole, so it is added after the sum."""

    def forward(self, input: Tensor) -> Tensor:
        return _SumOverPeers.apply(F.linear(input, self.weight)) + self.bias


class _ParallelQKNorm(QKNorm):
    """A `QKNorm` of which each rank holds some of the heads."""

    def mean_square(self, x: Tensor) -> Tensor:
        own_part = super().mean_square(x) * (x.shape[-1] / self.inner_dim)
        # Each rank uses the mean for its own heads, so its gradient must be summed too.
        return _CopyToPeers.apply(_SumOverPeers.apply(own_part))


def start_groups(tensor_size: int, timeout: timedelta) -> SimpleNamespace:
    """Makes process groups of `tensor_size` peers each, and returns them as the `mpu` that DeepSpeed asks for."""
    parallel_state.destroy_model_parallel()
    minutes = timeout // timedelta(minutes=1) + 2
    parallel_state.initialize_model_parallel(
        tensor_size, distributed_timeout_minutes=minutes, create_gloo_process_groups=False
    )
    mpu = SimpleNamespace()
    megatron_names = {"model": "tensor_model", "tensor_model": "tensor_model", "data": "data"}
    for deepspeed_name, megatron_name in megatron_names.items():
        for what in ("group", "rank", "world_size"):
            getter = getattr(parallel_state, f"get_{megatron_name}_parallel_{what}")
            setattr(mpu, f"get_{deepspeed_name}_parallel_{what}", getter)
    return mpu


def split_model(model: nn.Module, table: list[WeightInfo], tensor_size: int) -> None:
    """Shrinks a `model` on the meta device to one peer's share, along the axes that `table` gives."""
    for weight in table:
        if weight.split_axis is None:
            continue
        path, _, name = weight.name.rpartition(".")
        module = model.get_submodule(path)
        share = getattr(module, name).chunk(tensor_size, weight.split_axis)[0]
        setattr(module, name, nn.Parameter(torch.empty_like(share), not weight.frozen))
        if isinstance(module, QKNorm):
            module.__class__ = _ParallelQKNorm
        else:
            module.__class__ = _ColumnParallelLinear if weight.split_axis == 0 else _RowParallelLinear


def mark_split(parameters: list[tuple[nn.Parameter, WeightInfo]]) -> None:
    """Tells DeepSpeed which weights are split. Its gradient norm counts any other once, as if all peers shared it."""
    for parameter, weight in parameters:
        parameter.tensor_model_parallel = weight.split_axis is not None  # type: ignore[attr-defined]


def gather_pieces(piece: Tensor) -> list[Tensor]:
    """Returns every peer's `piece` of a split tensor, in the order of the peers."""
    pieces = [torch.empty_like(piece) for _ in range(parallel_state.get_tensor_model_parallel_world_size())]
    torch.distributed.all_gather(pieces, piece.contiguous(), parallel_state.get_tensor_model_parallel_group())
    return pieces
