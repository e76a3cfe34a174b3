"""Chooses the device that the model runs on, and looks after its threads and memory."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wamkit.configs.errors import UserError

OMP_PAUSE_SOFT = 1  # from omp.h


def choose_device(name: str | torch.device | None, local_rank: int | None = None) -> torch.device:
    """Returns the device to run on.

    Args:
        name: `cpu`, `cuda`, `cuda:N` or `auto`, which is a GPU if there is one. None means `auto`.
        local_rank: Chooses the GPU if `name` has no number. Without either, the current GPU is used.

    Raises:
        UserError: There is no such device.
    """
    name = str(name or "auto")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    match = re.fullmatch(r"auto|cpu|cuda(?::(?P<number>\d+))?", name)
    if not match:
        raise UserError(f"wamkit does not run on the device {name}; write cpu, cuda or cuda:1")
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if int(match["number"] or 0) >= gpus:
        raise UserError(f"there is no device {name}: PyTorch {torch.__version__} sees {gpus} GPUs here")
    if match["number"]:
        return torch.device(name)
    # Slurm may show each task all of the node's GPUs, or only its own.
    return torch.device("cuda", torch.cuda.current_device() if local_rank is None else local_rank % gpus)


def stop_openmp_threads() -> None:
    """Ends the OpenMP threads that torch has started for this thread. They come back if it needs them again.

    With more of them than cores, idle ones included, OpenMP sleeps after each operator, and small ones take far longer.
    """
    ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)


@contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Turns a GPU's out-of-memory error inside the block into a UserError that ends with `remedy`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"the GPU is out of memory; {remedy}") from None
