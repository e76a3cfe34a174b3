"""Writes `metrics.jsonl`, which has each step's line exactly once, however often the job is killed."""

import json
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from wamkit.checkpoints.metrics import METRICS, read_metrics
from wamkit.configs.system import storage

UPLOAD_SECONDS = 30


def loss_key(name: str) -> str:
    """Returns the key under which the metrics hold the objective's loss `name`."""
    return "loss" if name == "total" else f"loss_{name}"


class MetricsFile:
    """A run's `metrics.jsonl`. An object store cannot append, so a remote file is uploaded whole from time to time.

    Args:
        run_dir: The run's folder.
        step: The step that the job goes on from. Later lines are dropped, since those steps will be taken again.
    """

    def __init__(self, run_dir: str, step: int) -> None:
        self._url = storage.join(run_dir, METRICS)
        self._lines = [_encode(line) for line in read_metrics(run_dir) if line["step"] <= step]
        self._storing = threading.Lock()
        self._uploaded = time.monotonic()
        # A local file that has every line so far is appended to, so that `tail -f` can follow it.
        self._appends = False
        self.store()

    def append(self, line: dict[str, Any]) -> None:
        """Adds one step's metrics. A value that is not finite is written as null."""
        if storage.is_local(self._url):
            with self._storing:
                self._lines.append(_encode(line))
                self._try_in_place(lambda file: file.write(self._lines[-1]))
            return
        self._lines.append(_encode(line))
        if time.monotonic() - self._uploaded > UPLOAD_SECONDS and not self._storing.locked():
            self._uploaded = time.monotonic()
            threading.Thread(target=self._try_store, daemon=True).start()

    def store(self) -> None:
        """Makes every line so far durable."""
        with self._storing:
            self._try_in_place(lambda file: os.fsync(file.fileno()))
            if not self._appends:
                storage.write_bytes(self._url, b"".join(self._lines))
                self._appends = storage.is_local(self._url)

    def _try_in_place(self, work: Callable[[IO[bytes]], object]) -> None:
        """Calls `work` on the open local file. If that fails, the next `store` writes it anew or stops the run."""
        try:
            if self._appends:
                with Path(self._url).open("ab") as file:
                    work(file)
        except OSError:
            self._appends = False

    def _try_store(self) -> None:
        with suppress(Exception):  # The next checkpoint stores the lines, or stops the run.
            self.store()

    def close(self) -> None:
        """Stores the remaining lines, if it can."""
        self._try_store()


def _encode(line: dict[str, Any]) -> bytes:
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
    return json.dumps(finite).encode() + b"\n"
