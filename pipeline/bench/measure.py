"""How every benchmark takes its times, its memory and the floor of the device."""

import argparse
import ctypes
import gc
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.profiler import profile

from wamkit.configs.errors import UserError
from wamkit.pipeline.runtime.counts import peak_bytes, peak_flops, synchronize
from wamkit.pipeline.runtime.device import explain_out_of_memory

Work = Callable[[], object]
Figures = dict[str, Any]

# Use it as a decorator, which makes it anew for each call.
fitting = explain_out_of_memory("try a smaller --batch, or fewer model.layers")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def add_repeats(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--repeats", type=positive, default=default, metavar="N", help=f"timed runs (default: {default})"
    )


def add_trace(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", type=_writable, metavar="FILE", help="profile one more run, for ui.perfetto.dev")


def _writable(text: str) -> Path:
    """The profiler would only log its failure, and after all the runs."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"--trace {text} cannot be written; name a file in a folder that exists")
    return path


def measure(work: Work, device: torch.device, repeats: int, trace: Path | None = None) -> Figures:
    """The first call compiles, and on a GPU the next two still grow its memory pool; none of them counts."""
    forget_peaks(device)
    first, *_ = (seconds_of(work, device) for _ in range(3 if device.type == "cuda" else 1))
    seconds = [seconds_of(work, device) for _ in range(repeats)]
    figures = {"device": device_name(device), "first_call_s": round(first, 2), "ms": spread(seconds)} | peaks(device)
    if trace:
        write_trace(work, device, trace)
    return figures


def write_trace(work: Work, device: torch.device, path: Path) -> None:
    with profile(record_shapes=True) as profiler:
        seconds_of(work, device)
    profiler.export_chrome_trace(str(path))


def seconds_of(work: Work, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def spread(seconds: Sequence[float] | np.ndarray) -> dict[str, float]:
    """In milliseconds."""
    levels = {"median": 0.5, "min": 0, "max": 1, "p99": 0.99}
    return {name: round(1000 * float(np.quantile(seconds, level)), 3) for name, level in levels.items()}


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def forget_peaks(device: torch.device) -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # What an earlier case freed would count as this one's.
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):  # Some sandboxes refuse, and a process's peak then stays.
        Path("/proc/self/clear_refs").write_text("5")


def memory(field: str, process: int | str = "self") -> int:
    """In bytes, or 0 once the process has ended. `getrusage` would count its parent's peak as its own."""
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def peaks(device: torch.device) -> dict[str, float]:
    host = memory("VmHWM")
    own = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else host
    return {"peak_memory_gb": round(own / 1e9, 3), "peak_host_memory_gb": round(host / 1e9, 3)}


class Floor(NamedTuple):
    """The least time that work can take on a device, from its measured rates."""

    flops: float
    bytes: float

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Floor":
        return cls(peak_flops(device, dtype), peak_bytes(device))

    def seconds(self, flops: float, bytes: float = 0) -> float:
        return max(flops / self.flops, bytes / self.bytes)

    def report(self, least: float, median_ms: float) -> Figures:
        rates = {"tflop_per_s": rounded(self.flops / 1e12), "gb_per_s": rounded(self.bytes / 1e9)}
        return {"floor": rates | {"ms": rounded(1000 * least)}, "share_of_floor": rounded(1000 * least / median_ms)}
