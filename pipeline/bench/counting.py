"""Counts the arithmetic and the memory of any work on fake tensors, which have shapes and no values."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from functorch.compile import nop
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import compile_fx, config
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

# These make a tensor without touching its values, though their schemas do not say so.
FREE = ("_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Counter(TorchDispatchMode):
    """`FlopCounterMode`'s formulas, in a mode that also sees inside compiled graphs and counts the other operators."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0  # of linear layers and convolutions
        self.moved = 0  # bytes that all other operators but attention read and write, if none is fused
        self.operators = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if operator.is_view or name in FREE or not outputs:
            return result
        self.operators += 1
        if "attention" in name:
            return result
        if formula := flop_registry.get(operator.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        else:
            self.moved += sum(_touched(leaf) for leaf in tree_leaves((args, kwargs, outputs)))
        return result


def _touched(value: object) -> int:
    """A broadcast tensor is read once."""
    return min(value.nbytes, value.untyped_storage().nbytes()) if isinstance(value, Tensor) else 0


def saved_bytes(forward: Callable[[], Tensor], weights: Iterable[Tensor]) -> tuple[Tensor, int]:
    """The result, and the memory that is kept for its backward pass: each storage once and whole, but no weight's."""
    kept: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with saved_tensors_hooks(note, lambda tensor: tensor):
        result = forward()
    for weight in weights:
        kept.pop(weight.untyped_storage()._cdata, None)
    return result, sum(storage.nbytes() for storage in kept.values())


def without_kernels(graph: GraphModule, inputs: list[Tensor], options: Any = None, **_: Any) -> Any:
    """A `torch.compile` backend that is Inductor until it has chosen what the forward pass keeps."""
    backend = aot_autograd(
        fw_compiler=nop, partition_fn=compile_fx.partition_fn, decompositions=compile_fx.select_decomp_table()
    )
    # Patterns choose kernels, and take seconds to load.
    with config.patch((options or {}) | {"pattern_matcher": False}):
        return backend(graph, inputs)
