"""Pairs the frames of a LeRobot video with an episode's rows."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from wamkit.data_prep.sources.episodes import BrokenEpisode, Frames
from wamkit.data_prep.sources.lerobot_meta import EpisodeEntry, VideoSpan
from wamkit.data_prep.sources.video import Video

SLACK_FRAMES = 1.5  # writers disagree on whether a stretch or a file ends before or after its last frame


class Timeline:
    """How one camera's episodes lie in the video files that they share, according to a v3 `meta/episodes`."""

    def __init__(self, entries: Mapping[int, EpisodeEntry], camera: str, fps: float) -> None:
        self.file_ends: dict[str, float] = {}
        self.exclusive_ends: set[str] = set()  # files in which an episode starts at the time that another ends
        self.overlaps: dict[int, int] = {}  # another episode that claims some of its frames
        for path, group in groupby(sorted(_stretches(entries, camera, fps)), lambda stretch: stretch[0]):
            previous, end = None, 0.0
            for _, start, stop, number in group:
                if previous is not None and start < end + 0.5 / fps:
                    self.exclusive_ends.add(path)
                    if start < end - SLACK_FRAMES / fps:
                        self.overlaps |= {previous: number, number: previous}
                previous, end = number, max(end, stop)
            self.file_ends[path] = end

    def locate(self, video: Video, span: VideoSpan, length: int) -> VideoSpan:
        """The episode's span, checked against the file, and ending after its last frame."""
        if span.stop is None:
            return span
        period, end, stated = 1 / video.rate, self.file_ends[span.path], video.stated_duration
        # Wrong times may still lead to as many frames as an episode has rows, but to another episode's.
        if stated and end > stated + SLACK_FRAMES * period:
            raise BrokenEpisode(
                f"meta/episodes places episodes up to {end:.2f} s in {span.path}, which lasts {stated:.2f} s, so "
                "none of its times in that file can be trusted (after a merge, times must start again from 0)"
            )
        ends_on_last_frame = abs(span.stop - span.start - (length - 1) * period) < period / 2
        if ends_on_last_frame and span.path not in self.exclusive_ends:
            return span._replace(stop=span.stop + period)
        return span


def _stretches(entries: Mapping[int, EpisodeEntry], camera: str, fps: float) -> Iterator[tuple[str, float, float, int]]:
    for number, entry in entries.items():
        if (span := entry.videos.get(camera)) and span.stop is not None:
            # Only the frames that have rows matter, should `to_timestamp` be too late.
            stop = span.stop if entry.length is None else min(span.stop, span.start + entry.length / fps)
            yield span.path, span.start, stop, number


def frames_in_order(video: Video, span: VideoSpan, length: int, wanted: Sequence[int]) -> Frames:
    """Frames are counted, not looked up by the rows' times, which drift at 29.97 fps and late in a long file."""
    half, keep, count = 0.5 / video.rate, set(wanted), 0
    for time, frame in video.decode(span.start + half if span.start else 0):
        if span.stop is not None and time >= span.stop - half:
            break
        if time >= span.start - half:
            if count in keep:
                yield video.pixels(frame)
            count += 1
    if count != length:
        hint = "is it cut short?" if count < length else "prepare.match_frames=timestamp goes by the rows"
        raise BrokenEpisode(f"{span.path} has {count} frames for its {length} rows ({hint})")


def frames_by_timestamp(video: Video, span: VideoSpan, timestamps: np.ndarray, fps: float) -> Frames:
    """The frame nearest to each of the rows' `timestamps`, which count from the episode's start."""
    times = span.start + timestamps
    if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise BrokenEpisode("its timestamps do not rise")
    for time, (found, frame) in zip(times, video.nearest(times.tolist()), strict=True):
        if abs(found - time) > 0.51 / min(video.rate, fps) or found >= (span.stop or np.inf) - 1e-4:
            raise BrokenEpisode(f"{span.path} has no frame of it at {time:.3f} s")
        yield video.pixels(frame)
