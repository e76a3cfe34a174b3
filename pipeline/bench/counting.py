"""Counts the arithmetic and the memory of any work on fake tensors, which have shapes and no values."""

import copy
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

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
FREE = ("_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class WorkCounter(TorchDispatchMode):
    """`FlopCounterMode`'s formulas, in a mode that also sees inside compiled graphs and counts the other operators."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0  # of linear layers and convolutions
        self.moved = 0  # bytes that all other operators but attention read and write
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

    def backend(self, graph: GraphModule, inputs: list[Tensor], options: Any = None, **_: Any) -> Any:
        """For `torch.compile`: Inductor's choice of what to keep and what to fuse, without making its kernels."""
        split = aot_autograd(
            fw_compiler=partial(self._as_fused, options or {}),
            partition_fn=compile_fx.partition_fn,
            decompositions=compile_fx.select_decomp_table(),
        )
        # Patterns choose kernels, and take seconds to load.
        with config.patch((options or {}) | {"pattern_matcher": False}):
            return split(graph, inputs)

    def _as_fused(self, options: dict[str, Any], graph: GraphModule, _: object) -> Any:
        with config.patch(options):
            moved, kernels = _fused(graph)

        def run(*inputs: Any) -> Any:
            after = self.moved + moved, self.operators + kernels
            result = graph(*inputs)
            self.moved, self.operators = after
            return result

        return make_boxed_func(run)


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


def _fused(graph: GraphModule) -> tuple[int, int]:
    """What Inductor's scheduler makes of a graph for Triton: the bytes that `WorkCounter.moved` counts, and the kernels."""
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
            kernels = [n for n in nodes if not isinstance(n, NopKernelSchedulerNode) and not _is_result(n)]
            own = [node for node in kernels if not re.search("mm|attention", _library_name(node))]
            return sum(map(_traffic, own)), len(kernels)


def _traffic(node: BaseSchedulerNode) -> int:
    """Inductor's own estimate would charge a fused kernel that reads a third of a buffer for all of it."""
    uses = list(node.read_writes.reads_and_writes())
    buffers = node.get_read_write_buffer_accesses(include_reads=True, include_writes=True).items()
    return sum(min(size, sum(use.numbytes_hint() for use in uses if use.name == name)) for name, size in buffers)


def _is_result(node: BaseSchedulerNode) -> bool:
    return isinstance(node.node, MultiOutput)


def _library_name(node: BaseSchedulerNode) -> str:
    return getattr(node.node, "python_kernel_name", None) or ""
