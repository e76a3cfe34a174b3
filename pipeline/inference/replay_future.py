"""Compares the future that a policy imagines with the one that was recorded, in figures and as a video."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from wamkit.data_prep.images import tile_images
from wamkit.pipeline.evaluation.video import side_by_side
from wamkit.pipeline.inference.policy import Policy
from wamkit.pipeline.inference.replay import RecordedEpisode

LABEL_HEIGHT = 14  # pixels


class FutureComparison(NamedTuple):
    """The imagined and the real future of one episode.

    Attributes:
        frames: A video with the real frames on the left and the imagined ones on the right.
        imagined_errors: For each window that ends inside the episode, the mean squared error of its last imagined
            frame, in pixel levels from 0 to 255.
        repeat_errors: The same for taking each window's current frame as its last.
    """

    frames: list[np.ndarray]
    imagined_errors: list[float]
    repeat_errors: list[float]

    def errors(self) -> dict[str, Any]:
        """Returns the number of `windows` and both mean errors, which are None if the episode is too short for one."""
        errors = {"last_frame_mse": self.imagined_errors, "repeated_frame_mse": self.repeat_errors}
        means = {name: np.mean(values).item() if values else None for name, values in errors.items()}
        return {"windows": len(self.imagined_errors), **means}

    @property
    def summary(self) -> str:
        """The errors as a sentence."""
        if not self.imagined_errors:
            return "The episode is shorter than a window, so no last imagined frame can be scored."
        return (
            "Mean squared error of the last imagined frame: {last_frame_mse:.1f}, against {repeated_frame_mse:.1f} "
            "for repeating the current frame (windows: {windows})."
        ).format(**self.errors())


def compare_future(policy: Policy, episode: RecordedEpisode, replan: int) -> FutureComparison:
    """Lets `policy` imagine the future from every `replan`-th frame of `episode`.

    All of those windows are scored. The video leaves out the overlapping ones, so that its time never runs backwards.
    """
    inputs = policy.spec.inputs
    span = inputs.frame_stride * (inputs.video_frames - 1)
    starts = range(0, episode.length, replan)
    shown = starts[:: math.ceil(span / replan)]
    windows = {start: range(start, min(start + span + 1, episode.length), inputs.frame_stride) for start in starts}
    steps = sorted({step for window in windows.values() for step in window})

    real: dict[int, np.ndarray] = {}
    imagined: dict[int, np.ndarray] = {}  # by the window's start, until its last real frame has been read
    result = FutureComparison([], [], [])
    for step, (images, state, instruction, seed) in zip(steps, episode.observations(steps, "imagining"), strict=True):
        real[step] = tile_images(images, inputs.tiles).permute(1, 2, 0).numpy()
        if step in windows:
            _, imagined[step] = policy.imagine(images, state, instruction, seed)
        for start in [start for start in imagined if windows[start][-1] == step]:
            video = imagined.pop(start)
            if step == start + span:
                result.imagined_errors.append(_mean_squared_error(video[-1], real[step]))
                result.repeat_errors.append(_mean_squared_error(real[start], real[step]))
            if start in shown:
                recorded = [real[number] for number in windows[start]]
                result.frames.extend(map(_labelled_pair, recorded, video[: len(recorded)]))
        real = {number: frame for number, frame in real.items() if number > step - span}
    return result


def _mean_squared_error(guess: np.ndarray, real: np.ndarray) -> float:
    return np.square(guess.astype(np.float32) - real).mean().item()


def _labelled_pair(real: np.ndarray, imagined: np.ndarray) -> np.ndarray:
    return side_by_side([_labelled(real, "real"), _labelled(imagined, "imagined")])


def _labelled(frame: np.ndarray, label: str) -> np.ndarray:
    image = Image.fromarray(np.pad(frame, [(LABEL_HEIGHT, 0), (0, 0), (0, 0)]))
    ImageDraw.Draw(image).text((2, 0), label, fill="white")
    return np.asarray(image)
