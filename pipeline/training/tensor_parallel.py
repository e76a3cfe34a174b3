"""Splits attention heads and feed-forward layers over ranks, with megatron-core's groups and collectives.

Megatron's own linear layers are left aside: they return pairs, take only three axes and allocate as they are built.
"""

import warnings
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wamkit.pipeline.model.block import QKNorm
from wamkit.pipeline.model.weights import Weight

with warnings.catch_warnings(action="ignore"):  # about optional CUDA packages that we do not use
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region


@torch.library.custom_op("wamkit::reduce_from", mutates_args=())
def reduce_from(x: Tensor) -> Tensor:
    """The sum over tensor-parallel peers. Megatron's works in place, so the compiler gets it as an opaque operator."""
    return reduce_from_tensor_model_parallel_region(x.detach().clone(memory_format=torch.contiguous_format))


reduce_from.register_fake(lambda x: x.new_empty(x.shape))
reduce_from.register_autograd(lambda _, gradient: gradient)


class CopyTo(torch.autograd.Function):
    """Marks a value that each peer uses for its own share, so that its gradient is the sum of theirs."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return reduce_from(*gradients)


class ColumnLinear(nn.Linear):
    """Holds some of the outputs."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(CopyTo.apply(input))


class RowLinear(nn.Linear):
    """Holds some of the inputs. The bias is whole on every rank, so it is added after the sum."""

    def forward(self, input: Tensor) -> Tensor:
        return reduce_from(F.linear(input, self.weight)) + self.bias


class ParallelQKNorm(QKNorm):
    def mean_square(self, x: Tensor) -> Tensor:
        # Each rank uses the mean for its own heads, so its gradient must be summed too.
        return CopyTo.apply(reduce_from(super().mean_square(x) * (x.shape[-1] / self.inner)))


def start_groups(ranks: int, timeout: timedelta) -> SimpleNamespace:
    """Makes the process groups, and returns them as the `mpu` that DeepSpeed asks for."""
    parallel_state.destroy_model_parallel()
    minutes = timeout // timedelta(minutes=1) + 2
    parallel_state.initialize_model_parallel(
        ranks, distributed_timeout_minutes=minutes, create_gloo_process_groups=False
    )
    kinds = {"model": "tensor_model", "tensor_model": "tensor_model", "data": "data"}
    return SimpleNamespace(
        **{
            f"get_{ours}_parallel_{what}": getattr(parallel_state, f"get_{theirs}_parallel_{what}")
            for ours, theirs in kinds.items()
            for what in ("group", "rank", "world_size")
        }
    )


def split_model(model: nn.Module, table: list[Weight], ranks: int) -> None:
    """Shrinks a model on the meta device to one rank's share."""
    for weight in table:
        if weight.axis is not None:
            path, _, name = weight.name.rpartition(".")
            module = model.get_submodule(path)
            setattr(module, name, nn.Parameter(torch.empty_like(getattr(module, name).chunk(ranks, weight.axis)[0])))
            is_norm = isinstance(module, QKNorm)
            module.__class__ = ParallelQKNorm if is_norm else (ColumnLinear, RowLinear)[weight.axis]


def mark_split(model: nn.Module, table: list[Weight]) -> None:
    """DeepSpeed counts an unmarked weight in the gradient norm once, as if every rank held the same values."""
    for weight in table:
        model.get_parameter(weight.name).tensor_model_parallel = weight.axis is not None  # type: ignore[attr-defined]


def gather_pieces(piece: Tensor) -> list[Tensor]:
    pieces = [torch.empty_like(piece) for _ in range(parallel_state.get_tensor_model_parallel_world_size())]
    torch.distributed.all_gather(pieces, piece.contiguous(), parallel_state.get_tensor_model_parallel_group())
    return pieces
