"""Where the model runs."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wamkit.configs.errors import UserError

OMP_PAUSE_SOFT = 1  # from omp.h


def choose_device(name: str | torch.device | None, local_rank: int | None = None) -> torch.device:
    """Without a name it is `auto`: a GPU if there is one. Without a number, that of the rank, or the current one."""
    name, gpus = str(name or "auto"), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)):
        raise UserError(f"wamkit does not run on the device {name}; write cpu, cuda or cuda:1")
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if int(match[1] or 0) >= gpus:
        raise UserError(f"there is no device {name}: PyTorch {torch.__version__} sees {gpus} GPUs here")
    if match[1]:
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
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"the GPU is out of memory; {remedy}") from None
