"""`metrics.jsonl`: a line for each step, once, however often the job is killed."""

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


class MetricsFile:
    """Objects cannot be appended to, so a remote file is uploaded whole from time to time."""

    def __init__(self, run_dir: str, step: int) -> None:
        self._url = storage.join(run_dir, METRICS)
        # Steps after the checkpoint will be taken again.
        self._lines = [_encode(line) for line in read_metrics(run_dir) if line["step"] <= step]
        self._storing = threading.Lock()
        self._uploaded = time.monotonic()
        self._appends = False  # whether the file is local and has every line, so that `tail -f` can follow it
        self.store()

    def append(self, line: dict[str, Any]) -> None:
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
        """After a failure, the file may lack anything. The next `store` then writes it anew, or stops the run."""
        try:
            if self._appends:
                with Path(self._url).open("ab") as file:
                    work(file)
        except OSError:
            self._appends = False

    def _try_store(self) -> None:
        with suppress(Exception):  # the next checkpoint stores them, or stops the run
            self.store()

    def close(self) -> None:
        self._try_store()


def _encode(line: dict[str, Any]) -> bytes:
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
    return json.dumps(finite).encode() + b"\n"
