"""The callbacks that every run has: the progress bar, the pictures of the future, and Weights & Biases."""

import logging
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from PIL.Image import Image
from tqdm import tqdm

from wamkit.configs.system import storage
from wamkit.pipeline.training.callback import Callback

WANDB_CLOSE_SECONDS = 60

log = logging.getLogger(__name__)


class TrainingProgressBar(Callback):
    """Shows the run's progress, loss and speed on stderr."""

    def on_start(self) -> None:
        """Opens the bar."""
        self._bar = tqdm(
            desc="train",
            total=self.run.total_steps,
            initial=self.run.resumed_step,
            unit="step",
            mininterval=0.2 if sys.stderr.isatty() else 30,  # A log file keeps every refresh.
            maxinterval=60,
            smoothing=0.02,
        )

    def on_step(self, step: int, metrics: dict[str, Any]) -> None:
        """Advances the bar, and reports a skipped step."""
        if metrics["skipped"]:
            tqdm.write(f"Step {step} was skipped: its loss or gradient is not finite.", sys.stderr)
        summary = f"loss {metrics['loss']:.3f}, {metrics['samples_per_s']:.0f} samples/s"
        self._bar.set_postfix_str(summary, refresh=False)
        self._bar.update()

    def on_end(self, step: int, finished: bool) -> None:
        """Closes the bar."""
        self._bar.close()


class FuturePictures(Callback):
    """Stores each validation's picture of the imagined future in the run's folder `future`."""

    def on_validation(self, step: int, metrics: dict[str, Any], picture: Image | None) -> None:
        """Stores the picture. A failure is only reported, since a picture is not worth a run."""
        if picture is None:
            return
        try:
            with storage.writing(storage.join(self.run.run_dir, "future", f"step-{step:08d}.png")) as path:
                picture.save(path, "PNG")
        except Exception as error:
            tqdm.write(f"The picture of step {step} could not be stored: {error}", sys.stderr)


class WandbLogger(Callback):
    """Sends metrics and pictures to Weights & Biases, unless `wandb.mode` is `disabled`.

    It works in a thread of its own, so that neither a failure nor a delay of W&B reaches training.
    """

    def __init__(self) -> None:
        self._lines: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._send_lines, daemon=True)

    def on_start(self) -> None:
        """Starts the thread."""
        if self.run.settings.wandb.mode != "disabled":
            self._thread.start()

    def on_step(self, step: int, metrics: dict[str, Any]) -> None:
        """Queues the step's metrics."""
        self._queue(metrics)

    def on_validation(self, step: int, metrics: dict[str, Any], picture: Image | None) -> None:
        """Queues the validation's figures and its picture."""
        line = {"step": step, **metrics}
        if picture is not None:
            line["future"] = picture
        self._queue(line)

    def on_end(self, step: int, finished: bool) -> None:
        """Waits up to a minute for the queue to be sent."""
        if self._thread.is_alive():
            self._lines.put(None)
            self._thread.join(WANDB_CLOSE_SECONDS)

    def _queue(self, line: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._lines.put(line)

    def _send_lines(self) -> None:
        settings = self.run.settings
        run_dir = self.run.run_dir
        try:
            import wandb

            folder = Path(run_dir if storage.is_local(run_dir) else "runs")
            folder.mkdir(exist_ok=True)
            # Using the run's own id makes all of its jobs one W&B run.
            wandb_run = wandb.init(
                id=self.run.run_id,
                resume="allow",
                name=run_dir.rpartition("/")[2],
                dir=folder,
                config=settings.model_dump(mode="json"),
                settings=wandb.Settings(console="off", quiet=True),
                **settings.wandb.model_dump(),
            )
            # W&B's own step counter cannot go back, as ours does after a kill.
            wandb_run.define_metric("*", step_metric="step")
            for line in iter(self._lines.get, None):
                wandb_run.log({k: wandb.Image(v) if isinstance(v, Image) else v for k, v in line.items()})
            wandb_run.finish()
        except Exception as error:
            log.warning("Weights & Biases failed, and training goes on without it: %s", error)
