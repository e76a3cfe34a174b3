"""Pairs the frames of a LeRobot video with an episode's rows."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np

from wamkit.configs.errors import UserError, format_list
from wamkit.data_prep.sources.episodes import BrokenEpisode, Frames
from wamkit.data_prep.sources.folder import SourceFolder
from wamkit.data_prep.sources.lerobot_meta import EpisodeEntry, FileSpan, LeRobotInfo, video_columns
from wamkit.data_prep.sources.video import Video, is_video

SLACK_FRAMES = 1.5  # writers disagree on whether an episode or a file ends before or after its last frame


class Timeline:
    """Where one camera's episodes lie in the video files that they share, according to a v3 `meta/episodes`."""

    def __init__(self, entries: Mapping[int, EpisodeEntry], camera: str, fps: float) -> None:
        self.file_ends: dict[str, float] = {}
        self.exclusive_ends: set[str] = set()  # files in which an episode starts at the time that another ends
        self.overlaps: dict[int, int] = {}  # for an episode, another one that claims some of its frames
        for path, group in groupby(sorted(_spans(entries, camera, fps)), itemgetter(0)):
            previous = None
            end = 0.0
            for _, start, stop, number in group:
                if previous is not None and start < end + 0.5 / fps:
                    self.exclusive_ends.add(path)
                    if start < end - SLACK_FRAMES / fps:
                        self.overlaps |= {previous: number, number: previous}
                previous = number
                end = max(end, stop)
            self.file_ends[path] = end

    def locate(self, video: Video, span: FileSpan, length: int) -> FileSpan:
        """Checks the `span` of an episode of `length` frames against `video`. The result ends after its last frame."""
        if span.stop is None:
            return span
        period = 1 / video.rate
        end = self.file_ends[span.path]
        stated = video.stated_duration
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


def _spans(entries: Mapping[int, EpisodeEntry], camera: str, fps: float) -> Iterator[tuple[str, float, float, int]]:
    for number, entry in entries.items():
        span = entry.videos.get(camera)
        if span and span.stop is not None:
            # Only the frames that have rows matter, should `to_timestamp` be too late.
            stop = span.stop if entry.length is None else min(span.stop, span.start + entry.length / fps)
            yield span.path, span.start, stop, number


def frames_in_order(video: Video, span: FileSpan, length: int, wanted: Sequence[int]) -> Frames:
    """Yields the `wanted` frames of the episode in `span`, and checks that it has `length` frames.

    Frames are counted, because the rows' times drift at 29.97 fps and late in a long file.
    """
    half_period = 0.5 / video.rate
    wanted_set = set(wanted)
    count = 0
    for time, frame in video.decode(span.start + half_period if span.start else 0):
        if span.stop is not None and time >= span.stop - half_period:
            break
        if time >= span.start - half_period:
            if count in wanted_set:
                yield video.pixels(frame)
            count += 1
    if count != length:
        hint = "is it cut short?" if count < length else "prepare.match_frames=timestamp goes by the rows"
        raise BrokenEpisode(f"{span.path} has {count} frames for its {length} rows ({hint})")


def hash_frames(video: Video, span: FileSpan, timestamps: np.ndarray | None) -> str | None:
    """Returns a hash of the frames in `span`, or of those around its `timestamps`, as `Video.hash_span` does."""
    assert span.stop is not None
    half_period = 0.5 / video.rate
    if timestamps is None:
        return video.hash_span(span.start - half_period, span.stop - half_period)
    return video.hash_span(max(-half_period, span.start + min(0, timestamps.min()) - 3 * half_period), span.stop)


def frames_by_timestamp(video: Video, span: FileSpan, timestamps: np.ndarray, fps: float) -> Frames:
    """Yields the frame nearest to each of the rows' `timestamps`, which count from the start of `span`."""
    times = span.start + timestamps
    if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise BrokenEpisode("its timestamps do not rise")
    for time, (frame_time, frame) in zip(times, video.nearest(times.tolist()), strict=True):
        if abs(frame_time - time) > 0.51 / min(video.rate, fps) or frame_time >= (span.stop or np.inf) - 1e-4:
            raise BrokenEpisode(f"{span.path} has no frame of it at {time:.3f} s")
        yield video.pixels(frame)


def refuse_absent_videos(
    folder: SourceFolder, info: LeRobotInfo, entries: Mapping[int, EpisodeEntry], cameras: Sequence[str]
) -> None:
    """Raises `UserError`, with the likely cause, if no episode has a video file for one of the `cameras`."""

    def spans(camera: str) -> list[FileSpan]:
        return [entry.videos[camera] for entry in entries.values() if camera in entry.videos]

    def has_files(camera: str) -> bool:
        return info.features[camera].dtype != "video" or any(span.path in folder.files for span in spans(camera))

    absent = [camera for camera in cameras if not has_files(camera)]
    if not absent:
        return
    for camera in absent:
        videos = sorted(path for path in filter(is_video, folder.files) if camera in path.split("/"))
        if videos and spans(camera):
            raise UserError(
                f"{folder.url} has videos such as {videos[0]}, but its metadata leads to {spans(camera)[0].path}; "
                "correct video_path in meta/info.json, or the file numbers in meta/episodes"
            )
        if entries and not spans(camera):
            raise UserError(
                f"{folder.url}: meta/episodes does not say where in the videos each episode lies; "
                f"it needs the columns {format_list(video_columns(camera))}"
            )
    others = [name for name, feature in info.features.items() if feature.is_colour(name) and has_files(name)]
    remedy = f"choose among {format_list(others)} with prepare.cameras" if others else "is the download complete?"
    raise UserError(f"{folder.url} has no video files for {format_list(absent)}; {remedy}")
