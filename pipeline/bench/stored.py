"""What the benchmarks of storage share."""

import argparse
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import gettempdir

from torch import Tensor

from wamkit.checkpoints import store
from wamkit.checkpoints.tensors import Shapes, group_names, write_tensors
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.configs.system import storage
from wamkit.pipeline.bench.measure import Figures, rounded, summarize_ms
from wamkit.pipeline.training.saver import FILE_VALUES

MAX_PROBE_BYTES = 1 << 28


def add_location(parser: argparse._ActionsContainer) -> None:
    """Adds the `--at` option to `parser`."""
    parser.add_argument("--at", metavar="URL", help="work in a new folder here, and remove it (default: TMPDIR)")


@contextmanager
def temporary_folder(at: str | None) -> Iterator[str]:
    """Yields the URL of a new folder under `at`, or under TMPDIR, and removes the folder afterwards."""
    url = storage.join(storage.absolute(at or gettempdir()), f"bench-{uuid.uuid4().hex}")
    try:
        yield url
    finally:
        storage.remove(url)


def synthetic_run(settings: Settings, spec: ModelSpec) -> store.Run:
    """Returns the record of a run that never took place, for a checkpoint's manifest."""
    values = settings.model_dump(mode="json")
    return store.Run(
        id="bench", settings=values, spec=spec, data_version=1, data_fingerprint="", data_summary="", steps=1
    )


def store_weights(run_dir: str, run: store.Run, shapes: Shapes, read: Callable[[str], Tensor]) -> None:
    """Commits a checkpoint of the weights that `read` gives by name. It has no Adam moments, which no export reads."""
    groups = {f"weights-{n}.safetensors": names for n, names in enumerate(group_names(shapes, FILE_VALUES))}
    folder = store.checkpoint_url(run_dir, 1)
    for file, names in groups.items():
        write_tensors(storage.join(folder, file), {name: read(name).float() for name in names})
    manifest = store.CheckpointManifest(run=run, progress=store.Progress(step=1), files={"weights": list(groups)})
    store.commit(run_dir, manifest)


class StorageFloor:
    """Measures the rates of the store at `folder`, by writing one plain file of up to `size` bytes and reading it."""

    def __init__(self, folder: str, size: int) -> None:
        url = storage.join(folder, "plain")
        data = os.urandom(min(size, MAX_PROBE_BYTES))
        start = time.perf_counter()
        storage.write_bytes(url, data)
        written = time.perf_counter()
        storage.read_bytes(url)
        self.read_rate = len(data) / (time.perf_counter() - written)
        self.write_rate = len(data) / (written - start)

    def rates(self) -> Figures:
        """Returns the measured rates in GB/s."""
        return {"write_gb_per_s": rounded(self.write_rate / 1e9), "read_gb_per_s": rounded(self.read_rate / 1e9)}

    def report(self, seconds: list[float], read: int = 0, written: int = 0) -> Figures:
        """Returns the figures for runs of `seconds` that each `read` and had `written` so many bytes."""
        ms = summarize_ms(seconds)
        floor_seconds = read / self.read_rate + written / self.write_rate
        rate = (read + written) / 1e6 / ms["median"]
        return {"ms": ms, "gb_per_s": rounded(rate), "share_of_floor": rounded(1000 * floor_seconds / ms["median"])}
