"""How fast the loader delivers batches, noise included, from your shards or from made-up ones of a preset's sizes."""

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
from wamkit.pipeline.bench.measure import Figures, spread
from wamkit.pipeline.bench.relay import delayed_s3
from wamkit.pipeline.bench.shapes import add_settings, read_settings
from wamkit.pipeline.bench.stored import add_place, new_folder
from wamkit.pipeline.bench.synthetic_shards import make_shards
from wamkit.pipeline.data.batches import training_batches
from wamkit.pipeline.data.dataset import TrainingData

WARM_UP = 1.0  # seconds, in which the prefetched batches are used up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--shards", metavar="URL", help="read these shards, rather than made-up ones")
    add_place(where)
    add_settings(parser)
    for name, default, meaning in (
        ("windows", 280_000, "in the made-up index"),
        ("instructions", 40, "in the made-up index"),
        ("workers", 1, "loader processes"),
        ("concurrency", DataSettings().concurrency, "requests in flight for each"),
        ("batch", 16, "samples in a batch"),
        ("latency-ms", 0, "added to each S3 request of the workers"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    parser.add_argument("--seconds", type=float, default=10, metavar="S", help="to measure for (default: 10)")


def run(args: argparse.Namespace) -> Figures:
    if min(args.windows, args.instructions, args.batch, args.seconds) <= 0:
        raise UserError("--windows, --instructions, --batch and --seconds must be above 0")
    if args.latency_ms and not (args.workers and (args.shards or args.at or "").startswith("s3://")):
        raise UserError("--latency-ms needs an s3:// URL and at least one worker")
    with ExitStack() as stack:
        # A new cache folder too, so that the first batch waits for the index as on a new node.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="wamkit-"))
        url = args.shards or stack.enter_context(new_folder(args.at))
        values = {"shards": url, "workers": args.workers, "concurrency": args.concurrency, "cache_dir": scratch}
        settings = validate(DataSettings, values)
        if not args.shards:
            make_shards(url, read_settings(args)[1].inputs, args.windows, args.instructions)
        if args.latency_ms:
            stack.enter_context(delayed_s3(args.latency_ms / 1000))
        asked = {name: getattr(args, name) for name in ("workers", "concurrency", "batch", "latency_ms")}
        return asked | _measure(settings, args.batch, args.seconds)


def _measure(settings: DataSettings, size: int, seconds: float) -> Figures:
    numbers = [range(start, start + size) for start in range(0, int(20_000 * (seconds + WARM_UP)) + 2 * size, size)]
    began = time.perf_counter()
    dataset = TrainingData(settings, seed=0)
    with closing(training_batches(dataset, dataset.scaling(), Architecture(), 0, numbers, pin=False)) as batches:
        next(batches)
        first, memory = time.perf_counter(), _resident()
        while time.perf_counter() < first + WARM_UP:
            next(batches)
        times = [time.perf_counter()]
        for _ in batches:
            times.append(time.perf_counter())
            if times[-1] - times[0] >= seconds:
                break
            if len(times) % 64 == 0:
                memory = max(memory, _resident())
        memory = max(memory, _resident())
    return {
        "windows": dataset.epoch_size,
        "first_batch_seconds": round(first - began, 2),
        "windows_per_second": round(size * (len(times) - 1) / (times[-1] - times[0])),
        "batch_ms": spread(np.diff(times)),
        "resident_gb": round(memory / 1e9, 2),
    }


def _resident() -> int:
    """Of this process and its workers. Pages that they share are counted for each."""
    this = psutil.Process()
    return sum(process.memory_info().rss for process in [this, *this.children()])
