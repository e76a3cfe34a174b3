"""Videos of episodes. They hold the frames that the policy saw, so nothing more is rendered."""

from collections.abc import Sequence

import av
import numpy as np

from wamkit.configs.system import storage
from wamkit.pipeline.evaluation.benchmark import Episode

FPS = 8


def episodes_to_record(episodes: Sequence[Episode], count: int) -> set[Episode]:
    """Spread over the scenes, and among their first trials, so that every model is filmed in the same episodes."""
    scenes = len({episode.scene for episode in episodes})
    first = [episode for episode in episodes if episode.trial * scenes < count]
    return {first[number * len(first) // count] for number in range(count)}


def video_url(out: str, episode: Episode) -> str:
    return storage.join(out, "videos", f"{episode.file_name}.mp4")


def write_video(url: str, frames: Sequence[np.ndarray]) -> None:
    with storage.writing(url) as path, av.open(str(path), "w", format="mp4") as video:
        stream = video.add_stream("libx264", FPS, {"crf": "20"})
        assert isinstance(stream, av.VideoStream)
        (stream.height, stream.width, _), stream.pix_fmt = frames[0].shape, "yuv420p"  # what every browser plays
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        video.mux(stream.encode())
