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
from pathlib import Path
from typing import Any

import torch

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.configs.system.machine import private_folder

log = logging.getLogger(__name__)


@contextmanager
def compile_cache(device: torch.device, *shapes: Any) -> Iterator[None]:
    """Around the work that compiles; use it once in a process.

    `shapes` is JSON that names the work. PyTorch checks each entry itself, so a stale file costs only time.
    """
    _work_privately()
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    name = hashlib.sha256(json.dumps([torch.__version__, str(device), gpu, *shapes]).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "wamkit", "compiled")
    file, known = None, None
    with _optional():
        file = private_folder(folder.expanduser()) / name
        if file.exists():
            known = torch.compiler.load_cache_artifacts(file.read_bytes())
    yield
    if file and (made := torch.compiler.save_cache_artifacts()):
        data, info = made
        if not known or not set(info.inductor_artifacts) <= set(known.inductor_artifacts):
            with _optional():
                storage.write_bytes(str(file), data)


def _work_privately() -> None:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # PyTorch sets its default when it is imported, and would use that folder even if another user had made it.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        try:
            folder = private_folder(Path(tempfile.gettempdir(), f"wamkit-{os.getuid()}")) / "compiled"
        except OSError as error:
            raise UserError(f"{error}; remove it, or set TORCHINDUCTOR_CACHE_DIR") from None
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


@contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a read-only home, a full disk or a damaged file is not worth a run
        log.warning("Compiling without the cache (XDG_CACHE_HOME moves it): %s", error)
