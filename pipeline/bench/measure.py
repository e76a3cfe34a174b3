"""What the speed benchmarks share: taking times and peak memory, and the least time that a device could take."""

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

Workload = Callable[[], object]
Figures = dict[str, Any]

# This context manager must be used as a decorator, which makes it anew for each call.
suggest_smaller_batch = explain_out_of_memory("try a smaller --batch, or fewer model.layers")


def positive(text: str) -> int:
    """Parses an option's `text` as a whole number above 0."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def add_repeats(parser: argparse.ArgumentParser, default: int) -> None:
    """Adds the `--repeats` option to `parser`."""
    parser.add_argument(
        "--repeats", type=positive, default=default, metavar="N", help=f"timed runs (default: {default})"
    )


def add_trace(parser: argparse.ArgumentParser) -> None:
    """Adds the `--trace` option to `parser`."""
    parser.add_argument("--trace", type=_writable, metavar="FILE", help="profile one more run, for ui.perfetto.dev")


def _writable(text: str) -> Path:
    """Checks the path now, since the profiler would only log its failure, and only after all the runs."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"--trace {text} cannot be written; name a file in a folder that exists")
    return path


def measure(work: Workload, device: torch.device, repeats: int, trace: Path | None = None) -> Figures:
    """Warms `work` up, and returns its times and peak memory over `repeats` runs. One more is profiled to `trace`."""
    reset_peak_memory(device)
    first = time_call(work, device)  # This call compiles.
    if device.type == "cuda":
        for _ in range(2):  # These calls still grow the GPU's memory pool.
            time_call(work, device)
    seconds = [time_call(work, device) for _ in range(repeats)]
    figures = {
        "device": device_name(device),
        "first_call_s": round(first, 2),
        "ms": summarize_ms(seconds),
    } | peak_memory(device)
    if trace:
        write_trace(work, device, trace)
    return figures


def write_trace(work: Workload, device: torch.device, path: Path) -> None:
    """Profiles one run of `work`, and writes a Chrome trace to `path`."""
    with profile(record_shapes=True) as profiler:
        time_call(work, device)
    profiler.export_chrome_trace(str(path))


def time_call(work: Workload, device: torch.device) -> float:
    """Returns the seconds that one run of `work` takes, until `device` has finished it."""
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def summarize_ms(seconds: Sequence[float] | np.ndarray) -> dict[str, float]:
    """Returns the median, minimum, maximum and 99th percentile of `seconds`, in milliseconds."""
    levels = {"median": 0.5, "min": 0, "max": 1, "p99": 0.99}
    return {name: round(1000 * float(np.quantile(seconds, level)), 3) for name, level in levels.items()}


def rounded(value: float) -> float:
    """Returns `value` with four significant digits."""
    return float(f"{value:.4g}")


def device_name(device: torch.device) -> str:
    """Returns the GPU's model, or for a CPU its number of threads."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def reset_peak_memory(device: torch.device) -> None:
    """Frees what can be freed, and starts a new measurement for `peak_memory`."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # What an earlier case freed would count as this one's.
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):  # Some sandboxes refuse, and a process's peak then stays.
        Path("/proc/self/clear_refs").write_text("5")


def memory(field: str, process: int | str = "self") -> int:
    """Returns a `field` of the status of `process`, such as VmHWM, in bytes. It is 0 once the process has ended.

    `getrusage` would not do, since it counts the parent's peak as the child's own.
    """
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def peak_memory(device: torch.device) -> dict[str, float]:
    """Returns the peak memory of `device` and of this process since `reset_peak_memory`."""
    host = memory("VmHWM")
    on_device = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else host
    return {"peak_memory_gb": round(on_device / 1e9, 3), "peak_host_memory_gb": round(host / 1e9, 3)}


class Floor(NamedTuple):
    """A device's measured rates of arithmetic and of memory traffic, which give the least time that work can take."""

    flops: float
    bytes: float

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Floor":
        """Measures the rates of `device`, with matrix products in `dtype`."""
        return cls(peak_flops(device, dtype), peak_bytes(device))

    def seconds(self, flops: float, bytes: float = 0) -> float:
        """Returns the least time for work that computes `flops` and moves `bytes`."""
        return max(flops / self.flops, bytes / self.bytes)

    def report(self, floor_seconds: float, median_ms: float) -> Figures:
        """Returns the figures that compare the measured `median_ms` with `floor_seconds`."""
        rates = {"tflop_per_s": rounded(self.flops / 1e12), "gb_per_s": rounded(self.bytes / 1e9)}
        floor_ms = 1000 * floor_seconds
        return {"floor": rates | {"ms": rounded(floor_ms)}, "share_of_floor": rounded(floor_ms / median_ms)}
