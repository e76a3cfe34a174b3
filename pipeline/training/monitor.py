"""What rank 0 shows and records of a run: the progress bar, `metrics.jsonl`, pictures and W&B."""

import sys
from typing import Any

from PIL.Image import Image
from tqdm import tqdm

from wamkit.checkpoints.store import Run
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.pipeline.training.metrics import MetricsFile
from wamkit.pipeline.training.tracking import Tracker


class Monitor:
    def __init__(self, settings: Settings, run: Run, run_dir: str, step: int) -> None:
        self._run_dir = run_dir
        self.metrics = MetricsFile(run_dir, step)
        self._tracker = Tracker(settings.wandb, run, run_dir)
        interval = 0.2 if sys.stderr.isatty() else 30  # a log file keeps every refresh
        self._bar = tqdm(
            desc="train",
            total=run.steps,
            initial=step,
            unit="step",
            mininterval=interval,
            maxinterval=60,
            smoothing=0.02,
        )

    def record(self, line: dict[str, Any]) -> None:
        self._tracker.log(dict(line))
        if picture := line.pop("future", None):
            self._save(picture, line["step"])
        self.metrics.append(line)
        if line["skipped"]:
            self._bar.write(f"Step {line['step']} was skipped: its loss or gradient is not finite.", sys.stderr)
        self._bar.set_postfix_str(f"loss {line['loss']:.3f}, {line['samples_per_s']:.0f} samples/s", refresh=False)
        self._bar.update()

    def _save(self, picture: Image, step: int) -> None:
        try:
            with storage.writing(storage.join(self._run_dir, "future", f"step-{step:08d}.png")) as path:
                picture.save(path, "PNG")
        except Exception as error:  # a picture is not worth a run
            self._bar.write(f"The picture of step {step} could not be stored: {error}", sys.stderr)

    def close(self) -> None:
        self._bar.close()
        self.metrics.close()
        self._tracker.close()
