"""Compiles the blocks. All layers share the compiled code, so this takes seconds rather than minutes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.block import Block, CrossAttentionKV

# One block is compiled for each expert, for the last video layer, and for each batch size and gradient mode.
RECOMPILE_LIMIT = 64
# Inductor chooses this fusion by the number of rows, and so would compile again for a batch of long prompts.
FOR_ANY_ROWS = {"triton.mix_order_reduction": False}


def compile_blocks(model: nn.Module, backend: Any = "inductor", fullgraph: bool = False) -> None:
    """Compiles each `Block` and `CrossAttentionKV` of `model` in place. The other arguments are `torch.compile`'s."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, RECOMPILE_LIMIT)
    compiled = partial(torch.compile, backend=backend, fullgraph=fullgraph, dynamic=False)
    # Only `forward` is compiled, so that ZeRO 3's hooks on the module stay outside the graph.
    for module in model.modules():
        if isinstance(module, Block):
            module.forward = compiled(module.forward)  # type: ignore[method-assign]
        if isinstance(module, CrossAttentionKV):
            forward = compiled(module.forward, options=FOR_ANY_ROWS if backend == "inductor" else None)
            module.forward = partial(_with_any_rows, forward)  # type: ignore[method-assign]


def _with_any_rows(forward: Callable[..., KeysValues], rows: Tensor, index: Tensor) -> KeysValues:
    # The number of distinct text rows changes from batch to batch, so it is marked as dynamic.
    # A hook cannot do that, since ZeRO 3's own hook replaces the tensor afterwards.
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    return forward(rows, index)
