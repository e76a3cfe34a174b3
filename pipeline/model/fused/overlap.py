"""Lets a kernel start while the one before it still runs, which CUDA calls programmatic dependent launch.

A chunk is thousands of kernels of a few microseconds each. Started early, a kernel can fetch its weights from memory
while it waits for its inputs. Every kernel that is launched so must call `wait_for_inputs`, and before that it may
write nothing, and read only weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launch_options(device: torch.device) -> dict[str, Any]:
    """Returns the launch's keyword arguments that turn the overlap on, if `device` is a Hopper GPU or a later one."""
    can_overlap = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"OVERLAP": can_overlap, "launch_pdl": can_overlap}


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor, VALUES: tl.constexpr) -> None:
    """Asks the L2 cache for `VALUES` values from each of `pointers` under `mask`. It is safe on any data."""
    size: tl.constexpr = VALUES * pointers.dtype.element_ty.primitive_bitwidth // 8
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $3; mov.b32 $0, 0; }",
        "=r,l,r,r",
        [pointers, mask.to(tl.int32), tl.full(pointers.shape, size, tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Lets the next kernel start, and waits until the one before this has ended."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
