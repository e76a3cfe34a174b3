"""Turns LeRobot's batches into the observations that `wam serve` takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from wamkit_client import ClientError

STATE = "observation.state"


class ServerObservation(NamedTuple):
    """The first arguments of `ChunkClient.submit`."""

    images: dict[str, np.ndarray]
    state: np.ndarray | None
    instruction: str | None


def image_key(camera: str) -> str:
    """Returns LeRobot's key for a served `camera`. A model that was trained on LeRobot's data already has that name."""
    return camera if camera.startswith("observation.") else f"observation.images.{camera}"


def split_batch(batch: Mapping[str, Any], cameras: Sequence[str], has_state: bool) -> list[ServerObservation]:
    """Returns an observation for each robot or environment in `batch`, with only the `cameras` that the model reads."""
    needed = [image_key(camera) for camera in cameras] + ([STATE] if has_state else [])
    if missing := [key for key in needed if key not in batch]:
        found = [key for key in batch if key.startswith("observation.")]
        raise ClientError(f"the model needs {missing}, and LeRobot has {found}; match them with --rename_map")
    frames = {camera: _to_frames(batch[image_key(camera)]) for camera in cameras}
    count = len(frames[cameras[0]])
    states = batch[STATE].float().numpy(force=True) if has_state else [None] * count
    tasks = batch.get("task") or ""
    if isinstance(tasks, str):
        tasks = [tasks] * count
    # LeRobot's task is empty if the user gave none. The server then uses its --prompt, or says that it has none.
    return [
        ServerObservation({camera: frames[camera][row] for camera in cameras}, states[row], tasks[row] or None)
        for row in range(count)
    ]


def _to_frames(images: torch.Tensor) -> np.ndarray:
    """Undoes LeRobot's conversion of uint8 [height, width, 3] to floats with the channels first."""
    if images.is_floating_point():
        if not (images.min() >= 0 and images.max() <= 1):
            raise ClientError("LeRobot's images should lie between 0 and 1; remove the step that normalises them")
        images = (255 * images).round().to(torch.uint8)
    return images.permute(0, 2, 3, 1).numpy(force=True)
