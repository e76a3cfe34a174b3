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
from wamkit.pipeline.bench.measure import Figures, rounded, spread
from wamkit.pipeline.training.saver import FILE_VALUES

PLAIN_BYTES = 1 << 28  # at most


def add_place(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--at", metavar="URL", help="work in a new folder here, and remove it (default: TMPDIR)")


@contextmanager
def new_folder(at: str | None) -> Iterator[str]:
    url = storage.join(storage.absolute(at or gettempdir()), f"bench-{uuid.uuid4().hex}")
    try:
        yield url
    finally:
        storage.remove(url)


def synthetic_run(settings: Settings, spec: ModelSpec) -> store.Run:
    values = settings.model_dump(mode="json")
    return store.Run(
        id="bench", settings=values, spec=spec, data_version=1, data_fingerprint="", data_summary="", steps=1
    )


def store_weights(run_dir: str, run: store.Run, shapes: Shapes, read: Callable[[str], Tensor]) -> None:
    """A checkpoint without Adam's moments, which an export does not read."""
    groups = {f"weights-{n}.safetensors": names for n, names in enumerate(group_names(shapes, FILE_VALUES))}
    for file, names in groups.items():
        write_tensors(
            storage.join(store.checkpoint_url(run_dir, 1), file), {name: read(name).float() for name in names}
        )
    store.commit(
        run_dir, store.CheckpointManifest(run=run, progress=store.Progress(step=1), files={"weights": list(groups)})
    )


class PlainFile:
    """The floor of storage: the rates of writing one file of plain bytes there, and of reading it back."""

    def __init__(self, folder: str, size: int) -> None:
        url, data = storage.join(folder, "plain"), os.urandom(min(size, PLAIN_BYTES))
        start = time.perf_counter()
        storage.write_bytes(url, data)
        written = time.perf_counter()
        storage.read_bytes(url)
        self.write_rate, self.read_rate = len(data) / (written - start), len(data) / (time.perf_counter() - written)

    def rates(self) -> Figures:
        return {"write_gb_per_s": rounded(self.write_rate / 1e9), "read_gb_per_s": rounded(self.read_rate / 1e9)}

    def report(self, seconds: list[float], read: int = 0, written: int = 0) -> Figures:
        ms, least = spread(seconds), read / self.read_rate + written / self.write_rate
        rate = (read + written) / 1e6 / ms["median"]
        return {"ms": ms, "gb_per_s": rounded(rate), "share_of_floor": rounded(1000 * least / ms["median"])}
