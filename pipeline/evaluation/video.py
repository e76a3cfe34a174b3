"""Videos of episodes. They hold the frames that the policy saw, so nothing more has to be rendered."""

from collections.abc import Sequence

import av
import numpy as np
from PIL import Image

from wamkit.configs.system import storage
from wamkit.pipeline.evaluation.simulator import Episode

FPS = 8


def episodes_to_record(episodes: Sequence[Episode], count: int) -> set[Episode]:
    """Returns `count` of `episodes`, spread over the scenes' first trials. Every model is recorded in the same ones."""
    scene_count = len({episode.scene for episode in episodes})
    first_trials = [episode for episode in episodes if episode.trial * scene_count < count]
    return {first_trials[number * len(first_trials) // count] for number in range(count)}


def video_url(out: str, episode: Episode) -> str:
    """Returns where the video of `episode` goes in the evaluation's folder `out`."""
    return storage.join(out, "videos", f"{episode.file_name}.mp4")


def side_by_side(images: Sequence[np.ndarray]) -> np.ndarray:
    """Returns one video frame with `images` in a row, padded with black to the even sides that H.264 needs."""
    height = max(len(image) for image in images)
    row = np.hstack([np.pad(image, [(0, height - len(image)), (0, 0), (0, 0)]) for image in images])
    return np.pad(row, [(0, height % 2), (0, row.shape[1] % 2), (0, 0)])


def write_video(url: str, frames: Sequence[np.ndarray]) -> None:
    """Writes RGB `frames` to `url` as an MP4 file."""
    with storage.writing(url) as path, av.open(str(path), "w", format="mp4") as video:
        stream = video.add_stream("libx264", FPS, {"crf": "20"})
        assert isinstance(stream, av.VideoStream)
        stream.cctx.height, stream.cctx.width, _ = frames[0].shape
        stream.cctx.pix_fmt = "yuv420p"  # Every browser plays this format.
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        video.mux(stream.encode())


def write_gif(url: str, frames: Sequence[np.ndarray]) -> None:
    """Writes RGB `frames` to `url` as a GIF that loops. Unlike an MP4 file, that plays in a README."""
    first, *others = map(Image.fromarray, frames)
    with storage.writing(url) as path:
        first.save(path, "GIF", save_all=True, append_images=others, duration=1000 // FPS, loop=0)
