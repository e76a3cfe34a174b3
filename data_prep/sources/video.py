"""Decodes video files with PyAV."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import VideoReformatter

from wamkit.data_prep.sources.episodes import BrokenEpisode, parsing
from wamkit.data_prep.sources.folder import SourceFolder

SUFFIXES = (
    ".mp4",
    ".mov",
    ".m4v",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".mts",
    ".m2ts",
    ".ts",
    ".3gp",
    ".wmv",
    ".flv",
)
# A playlist under a video's name would have FFmpeg open other files.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv"}
MAX_STRETCH = 4  # of pixels that are not square; a damaged header must not fill the memory

Timed = tuple[float, av.VideoFrame]  # seconds from the file's first frame


def is_video(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


class Video:
    def __init__(self, container: InputContainer, path: str, threads: int) -> None:
        self.container, self.path = container, path
        if (stream := container.streams.best("video")) is None:
            raise BrokenEpisode(f"{path} holds no video")
        self.stream = container.streams.video[container.streams.video.index(stream)]
        if self.stream.codec_context is None or not self.stream.time_base:
            raise BrokenEpisode(f"{path} is damaged, or in a codec that FFmpeg does not know")
        self.stream.thread_type, self.stream.thread_count = "AUTO", threads
        # Decoders patch up damage without a word. H.264's marks such frames, and must forgive what a seek leaves out.
        if self.stream.codec_context.name != "h264":
            self.stream.codec_context.options = {"err_detect": "explode"}
        self.rate = float(self.stream.average_rate or self.stream.guessed_rate or 0)
        if not self.rate:
            raise BrokenEpisode(f"{path} has no frames")
        self._tick, self._origin = float(self.stream.time_base), self.stream.start_time or 0
        self.stated_duration = (self.stream.duration or 0) * self._tick  # 0 where the header has none
        self._pixel_aspect = self.stream.sample_aspect_ratio or 1
        self._reformatter = VideoReformatter()

    def duration(self) -> float:
        if self.stated_duration:
            return self.stated_duration
        # Matroska states only the length of sound and picture together, and a browser's recording not even that.
        end, longest = 0.0, 0.0
        for packet in self.container.demux():
            if packet.pts is not None:
                longest = max(longest, float(packet.pts * packet.time_base))
                if packet.stream is self.stream:
                    lasts = packet.duration * self._tick if packet.duration else 1 / self.rate
                    end = max(end, (packet.pts - self._origin) * self._tick + lasts)
        if (stated := (self.container.duration or 0) / av.time_base) > max(end, longest) + 0.5:
            raise BrokenEpisode(f"{self.path} is cut short: it ends after {end:.1f} of {stated:.1f} s")
        return end

    def decode(self, start: float = 0) -> Iterator[Timed]:
        """The frames in order, from one that is shown no later than `start`."""
        back = 0.0
        while start > 0:
            # A seek may land late, where frames are stored out of order or the file has no index.
            target = max(0, start - back)
            self.container.seek(self._origin + int(target / self._tick), stream=self.stream)
            frames = self._timed(start)
            first = list(itertools.islice(frames, 1))
            if target == 0 or (first and first[0][0] <= start):
                return itertools.chain(first, frames)
            back = max(1, 4 * back)
        return self._timed(start)

    def _timed(self, start: float) -> Iterator[Timed]:
        # AVI stores only the order of decoding, which runs ahead of showing by the frames that the decoder holds back.
        held = self.stream.codec_context.reorder_depth if self.container.format.name == "avi" else None
        time = -1 / self.rate
        for frame in self.container.decode(self.stream):
            stamp = frame.pts if held is None else frame.dts
            if stamp is None:
                time += 1 / self.rate
            else:
                time = (stamp - self._origin) * self._tick - (held or 0) / self.rate
            if frame.is_corrupt and time > start - 1 / self.rate:
                raise BrokenEpisode(f"{self.path} is damaged or cut short at {time:.2f} s")
            yield time, frame

    def nearest(self, times: Sequence[float]) -> Iterator[Timed]:
        """For each of the ascending `times`, the frame whose timestamp is nearest."""
        frames = self.decode(times[0])
        current, following = next(frames, None), next(frames, None)
        if current is None:
            raise BrokenEpisode(f"{self.path} has no frame at {times[0]:.2f} s; is it cut short?")
        for time in times:
            # The margin settles ties alike, however the two times were rounded.
            while following and following[0] - time < time - current[0] - 1e-6:
                current, following = following, next(frames, None)
            lasts = max((current[1].duration or 0) * self._tick, 1 / self.rate)
            if following is None and time > current[0] + 2 * lasts:
                raise BrokenEpisode(f"{self.path} is cut short: it has no frame at {time:.2f} s")
            yield current

    def pixels(self, frame: av.VideoFrame) -> np.ndarray:
        """As a player shows it, uint8 [height, width, 4]. A fourth channel makes this and resizing a third faster."""
        width = min(max(1, round(frame.width * self._pixel_aspect)), MAX_STRETCH * frame.width)
        image = self._reformatter.reformat(frame, width, format="rgba", threads=1).to_ndarray()
        # Not `frame.side_data`, which makes a reference cycle and so keeps the frame until the collector runs.
        matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg]
        if matrix is None:
            return image
        # The pixel at (x, y) is shown at (a·x + c·y, b·x + d·y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if min(abs(a), abs(b)) > 0.02 * max(abs(a), abs(b)):
            raise BrokenEpisode(
                f"{self.path} is shown turned by {frame.rotation}°, not by a right angle; encode it upright"
            )
        if abs(b) > abs(a):
            image, a, d = image.transpose(1, 0, 2), c, b
        return image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


@contextmanager
def open_video(folder: SourceFolder, path: str, threads: int = 1) -> Iterator[Video]:
    if not folder.files[path].size:
        raise BrokenEpisode(f"{path} is empty")
    with (
        folder.open(path) as file,
        parsing(path),
        av.open(file, "r", container_options=_CONTAINERS, metadata_errors="ignore") as container,
    ):
        yield Video(container, path, threads)
