"""Counts the arithmetic and the memory of any work on fake tensors, which have shapes and no values."""

import copy
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, override

import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import MultiOutput
from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

# These make a tensor without touching its values, though their schemas do not say so.
_FREE_OPERATORS = ("_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class WorkCounter(TorchDispatchMode):
    """Counts the operators that run under it. It has `FlopCounterMode`'s formulas, and also sees into compiled graphs.

    Attributes:
        flops: The arithmetic of linear layers and convolutions.
        moved: The bytes that all other operators but attention read and write.
        operators: The number of operators, or of kernels in a compiled graph.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.moved = 0
        self.operators = 0

    @classmethod
    @override
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if operator.is_view or name in _FREE_OPERATORS or not outputs:
            return result
        self.operators += 1
        if "attention" in name:
            return result
        if formula := flop_registry.get(operator.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        else:
            self.moved += sum(_bytes_touched(leaf) for leaf in tree_leaves((args, kwargs, outputs)))
        return result

    def backend(self, graph: GraphModule, inputs: list[Tensor], options: Any = None, **_: Any) -> Any:
        """A `torch.compile` backend that chooses what to keep and to fuse as Inductor does, and makes no kernels."""
        split = aot_autograd(
            fw_compiler=partial(self._counted_as_fused, options or {}),
            partition_fn=compile_fx.partition_fn,
            decompositions=compile_fx.select_decomp_table(),
        )
        # Patterns choose kernels, and take seconds to load.
        with config.patch((options or {}) | {"pattern_matcher": False}):
            return split(graph, inputs)

    def _counted_as_fused(self, options: dict[str, Any], graph: GraphModule, _: object) -> Any:
        with config.patch(options):
            moved, kernels = _count_fused(graph)

        def run(*inputs: Any) -> Any:
            # Running the graph counts its arithmetic. Its unfused traffic is replaced by the fused one.
            moved_before = self.moved
            operators_before = self.operators
            result = graph(*inputs)
            self.moved = moved_before + moved
            self.operators = operators_before + kernels
            return result

        return make_boxed_func(run)


def _bytes_touched(value: object) -> int:
    """Returns the bytes that reading `value` moves. For a broadcast tensor, that is only its storage."""
    return min(value.nbytes, value.untyped_storage().nbytes()) if isinstance(value, Tensor) else 0


def saved_bytes(forward: Callable[[], Tensor], weights: Iterable[Tensor]) -> tuple[Tensor, int]:
    """Returns the result of `forward` and the bytes kept for its backward pass: whole storages, without `weights`."""
    kept: dict[int, torch.UntypedStorage] = {}

    def record(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with saved_tensors_hooks(record, lambda tensor: tensor):
        result = forward()
    for weight in weights:
        kept.pop(weight.untyped_storage()._cdata, None)
    return result, sum(storage.nbytes() for storage in kept.values())


def _count_fused(graph: GraphModule) -> tuple[int, int]:
    """Returns the bytes moved and the number of kernels, once Inductor's scheduler has fused `graph` for Triton."""
    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(inputs)
    assert mode is not None
    with _disable_current_modes(), config.patch(cpu_backend="triton"), V.set_fake_mode(mode), DebugContext():
        compile_fx.view_to_reshape(graph)
        lowering = GraphLowering(graph, inputs, mode.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            nodes = Scheduler(lowering.operations).nodes
            kernels = [node for node in nodes if _is_kernel(node)]
            generated = [node for node in kernels if not re.search("mm|attention", _library_name(node))]
            return sum(map(_bytes_moved, generated)), len(kernels)


def _bytes_moved(node: BaseSchedulerNode) -> int:
    """Inductor's own estimate would charge a fused kernel that reads a third of a buffer for all of it."""
    uses = list(node.read_writes.reads_and_writes())
    buffers = node.get_read_write_buffer_accesses(include_reads=True, include_writes=True).items()
    return sum(min(size, sum(use.numbytes_hint() for use in uses if use.name == name)) for name, size in buffers)


def _is_kernel(node: BaseSchedulerNode) -> bool:
    return not isinstance(node, NopKernelSchedulerNode) and not isinstance(node.node, MultiOutput)


def _library_name(node: BaseSchedulerNode) -> str:
    return getattr(node.node, "python_kernel_name", None) or ""
