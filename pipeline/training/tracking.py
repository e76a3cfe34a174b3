"""Weights & Biases, in a thread of its own, so that neither its failure nor its delay reaches training."""

import logging
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from PIL.Image import Image

from wamkit.checkpoints.store import Run
from wamkit.configs.settings import WandbSettings
from wamkit.configs.system import storage

CLOSE_SECONDS = 60

log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, settings: WandbSettings, run: Run, run_dir: str) -> None:
        self._lines: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._send, args=(settings, run, run_dir), daemon=True)
        if settings.mode != "disabled":
            self._thread.start()

    def log(self, line: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._lines.put(line)

    def close(self) -> None:
        if self._thread.is_alive():
            self._lines.put(None)
            self._thread.join(CLOSE_SECONDS)

    def _send(self, settings: WandbSettings, run: Run, run_dir: str) -> None:
        try:
            import wandb

            folder = Path(run_dir if storage.is_local(run_dir) else "runs")
            folder.mkdir(exist_ok=True)
            # The run's own id makes all its jobs one W&B run.
            tracked = wandb.init(
                id=run.id,
                resume="allow",
                name=run_dir.rpartition("/")[2],
                dir=folder,
                config=run.settings,
                settings=wandb.Settings(console="off", quiet=True),
                **settings.model_dump(),
            )
            # W&B's own step cannot go back, as ours does after a kill.
            tracked.define_metric("*", step_metric="step")
            while (line := self._lines.get()) is not None:
                tracked.log({k: wandb.Image(v) if isinstance(v, Image) else v for k, v in line.items()})
            tracked.finish()
        except Exception as error:
            log.warning("Weights & Biases failed, and training goes on without it: %s", error)
