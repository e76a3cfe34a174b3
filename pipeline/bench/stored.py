"""What the benchmarks of storage share."""

import argparse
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
from wamkit.pipeline.training.saver import FILE_VALUES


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


def tensor_files(folder: str) -> list[str]:
    """Returns the URLs of the safetensors files in `folder`."""
    return [storage.join(folder, name) for name in storage.list_names(folder) if name.endswith(".safetensors")]
