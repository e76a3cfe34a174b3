"""Measures how fast the loader delivers batches, noise included, from your shards or from made-up ones."""

import argparse
import tempfile
import time
from contextlib import ExitStack, closing

import numpy as np
import psutil

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError
from wamkit.configs.load import validate
from wamkit.configs.model import Architecture
from wamkit.pipeline.bench.measure import Figures, summarize_ms
from wamkit.pipeline.bench.relay import delayed_s3
from wamkit.pipeline.bench.shapes import add_settings, read_settings
from wamkit.pipeline.bench.stored import add_location, temporary_folder
from wamkit.pipeline.bench.synthetic_shards import make_shards
from wamkit.pipeline.data.batches import training_batches
from wamkit.pipeline.data.dataset import TrainingData

WARM_UP_SECONDS = 1.0  # The prefetched batches are used up in this time.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this benchmark's options to `parser`."""
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--shards", metavar="URL", help="read these shards, rather than made-up ones")
    add_location(where)
    add_settings(parser)
    for name, default, meaning in (
        ("windows", 280_000, "in the made-up index"),
        ("instructions", 40, "in the made-up index"),
        ("robots", 1, "among which the made-up windows and instructions are divided"),
        ("workers", 1, "loader processes"),
        ("concurrency", DataSettings().concurrency, "requests in flight for each"),
        ("batch", 16, "samples in a batch"),
        ("latency-ms", 0, "added to each S3 request of the workers"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    parser.add_argument("--seconds", type=float, default=10, metavar="S", help="to measure for (default: 10)")


def run(args: argparse.Namespace) -> Figures:
    """Returns the loader's rate, the time to its first batch, and its memory."""
    if min(args.windows, args.instructions, args.batch, args.seconds) <= 0:
        raise UserError("--windows, --instructions, --batch and --seconds must be above 0")
    if not 1 <= args.robots <= (1 if args.shards else args.windows):
        raise UserError("--robots is for made-up shards, and must be between 1 and --windows")
    is_on_s3 = (args.shards or args.at or "").startswith("s3://")
    if args.latency_ms and not (args.workers and is_on_s3):
        raise UserError("--latency-ms needs an s3:// URL and at least one worker")
    with ExitStack() as stack:
        # The cache folder is new too, so that the first batch waits for the index as on a new node.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="wamkit-"))
        url = args.shards or stack.enter_context(temporary_folder(args.at))
        values = {"shards": url, "workers": args.workers, "concurrency": args.concurrency, "cache_dir": scratch}
        settings = validate(DataSettings, values)
        if not args.shards:
            make_shards(url, read_settings(args)[1].inputs, args.windows, args.instructions, args.robots)
        if args.latency_ms:
            stack.enter_context(delayed_s3(args.latency_ms / 1000))
        asked = {name: getattr(args, name) for name in ("workers", "concurrency", "batch", "latency_ms")}
        return asked | _measure(settings, args.batch, args.seconds)


def _measure(settings: DataSettings, size: int, seconds: float) -> Figures:
    samples = int(20_000 * (seconds + WARM_UP_SECONDS)) + 2 * size  # This is more than a loader delivers in that time.
    numbers = [range(start, start + size) for start in range(0, samples, size)]
    start_time = time.perf_counter()
    dataset = TrainingData(settings, seed=0)
    with closing(training_batches(dataset, dataset.spec(Architecture()), 0, numbers, pin=False)) as batches:
        next(batches)
        first = time.perf_counter()
        memory = _resident_bytes()
        while time.perf_counter() < first + WARM_UP_SECONDS:
            next(batches)
        times = [time.perf_counter()]
        for _ in batches:
            times.append(time.perf_counter())
            if times[-1] - times[0] >= seconds:
                break
            if len(times) % 64 == 0:
                memory = max(memory, _resident_bytes())
        memory = max(memory, _resident_bytes())
    return {
        "robots": len(dataset.robots),
        "windows": dataset.epoch_size,
        "first_batch_seconds": round(first - start_time, 2),
        "windows_per_second": round(size * (len(times) - 1) / (times[-1] - times[0])),
        "batch_ms": summarize_ms(np.diff(times)),
        "resident_gb": round(memory / 1e9, 2),
    }


def _resident_bytes() -> int:
    """Returns the memory of this process and its workers. Pages that they share are counted for each."""
    this = psutil.Process()
    return sum(process.memory_info().rss for process in [this, *this.children()])
