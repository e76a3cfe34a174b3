"""Keeps compiled kernels in the user's cache folder, so that a requeued job or another node does not compile again.

The compiler works on the node's own disk, since many ranks writing to one shared folder trip over each other, and
its results travel as one file. They are code, so both places are closed to other users.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.configs.system.machine import private_folder

log = logging.getLogger(__name__)


@contextmanager
def compile_cache(device: torch.device, *key: Any) -> Iterator[dict[str, Any]]:
    """Loads cached kernels before the block, and stores those that it compiles. Use it once in a process.

    PyTorch checks each cached kernel itself, so a stale file costs only time.

    Args:
        device: Where the kernels run.
        *key: JSON values that identify what is compiled, such as its shapes.

    Yields:
        The choices that earlier runs made by timing these kernels. JSON values that the block adds are stored too.
    """
    _use_private_work_folder()
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    name = hashlib.sha256(json.dumps([torch.__version__, str(device), gpu, *key]).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "wamkit", "compiled")
    file = None
    cached = None
    stored_choices = {}
    with _warn_on_error():
        file = private_folder(folder.expanduser()) / name
        if file.exists():
            cached = torch.compiler.load_cache_artifacts(file.read_bytes())
        if file.with_suffix(".json").exists():
            stored_choices = json.loads(file.with_suffix(".json").read_text())
    choices = deepcopy(stored_choices)
    yield choices
    if file and choices != stored_choices:
        with _warn_on_error():
            storage.write_bytes(str(file.with_suffix(".json")), json.dumps(choices).encode())
    artifacts = torch.compiler.save_cache_artifacts() if file else None
    if artifacts:
        data, info = artifacts
        if not cached or not set(info.inductor_artifacts) <= set(cached.inductor_artifacts):
            with _warn_on_error():
                storage.write_bytes(str(file), data)


def _use_private_work_folder() -> None:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # PyTorch sets its default when it is imported, and would use that folder even if another user had made it.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        try:
            folder = private_folder(Path(tempfile.gettempdir(), f"wamkit-{os.getuid()}")) / "compiled"
        except OSError as error:
            raise UserError(f"{error}; remove it, or set TORCHINDUCTOR_CACHE_DIR") from None
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


@contextmanager
def _warn_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A read-only home, a full disk or a damaged file is not worth a run.
        log.warning("Compiling without the cache (XDG_CACHE_HOME moves it): %s", error)
