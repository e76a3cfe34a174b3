"""Decodes video files with PyAV."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import VideoReformatter

from wamkit.data_prep.sources.episodes import BrokenEpisode, hash_bytes, parsing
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
MAX_REORDER = 32  # No codec stores a frame further than this from its place in the order of showing.

TimedFrame = tuple[float, av.VideoFrame]  # seconds from the file's first frame


def is_video(path: str) -> bool:
    """Returns whether `path` has the suffix of a supported video container."""
    return path.lower().endswith(SUFFIXES)


class Video:
    """The video stream of an open file. `open_video` makes one.

    Attributes:
        rate: Its average frame rate.
        stated_duration: Its length in seconds according to the header, or 0.
    """

    def __init__(self, container: InputContainer, path: str, threads: int) -> None:
        self.container = container
        self.path = path
        stream = container.streams.best("video")
        if stream is None:
            raise BrokenEpisode(f"{path} holds no video")
        self.stream = container.streams.video[container.streams.video.index(stream)]
        if self.stream.cctx is None or not self.stream.time_base:
            raise BrokenEpisode(f"{path} is damaged, or in a codec that FFmpeg does not know")
        self.stream.cctx.thread_type = "AUTO"
        self.stream.cctx.thread_count = threads
        # Decoders hide damage by default. H.264's marks damaged frames, and must tolerate what a seek leaves out.
        if self.stream.cctx.name != "h264":
            self.stream.cctx.options = {"err_detect": "explode"}
        self.rate = float(self.stream.average_rate or self.stream.guessed_rate or 0)
        if not self.rate:
            raise BrokenEpisode(f"{path} has no frames")
        self._time_base = float(self.stream.time_base)
        self._first_timestamp = self.stream.start_time or 0
        self.stated_duration = (self.stream.duration or 0) * self._time_base  # 0 where the header has none
        self._pixel_aspect = self.stream.sample_aspect_ratio or 1
        self._reformatter = VideoReformatter()

    def duration(self) -> float:
        """Returns the length in seconds. Where the header has none, it reads through the file."""
        if self.stated_duration:
            return self.stated_duration
        # Matroska states only the length of sound and picture together, and a browser's recording not even that.
        end = 0.0
        longest = 0.0
        for packet in self.container.demux():
            if packet.pts is not None:
                longest = max(longest, float(packet.pts * packet.time_base))
                if packet.stream is self.stream:
                    duration = packet.duration * self._time_base if packet.duration else 1 / self.rate
                    end = max(end, (packet.pts - self._first_timestamp) * self._time_base + duration)
        stated = (self.container.duration or 0) / av.time_base
        if stated > max(end, longest) + 0.5:
            raise BrokenEpisode(f"{self.path} is cut short: it ends after {end:.1f} of {stated:.1f} s")
        return end

    def decode(self, start: float = 0) -> Iterator[TimedFrame]:
        """Returns the frames in order with their times, beginning at `start` seconds or somewhat before."""
        margin = 0.0
        while start > 0:
            # A seek may land late, where frames are stored out of order or the file has no index.
            target = max(0, start - margin)
            self.container.seek(self._first_timestamp + int(target / self._time_base), stream=self.stream)
            frames = self._decode_from_here(start)
            first = list(itertools.islice(frames, 1))
            if target == 0 or (first and first[0][0] <= start):
                return itertools.chain(first, frames)
            margin = max(1, 4 * margin)
        return self._decode_from_here(start)

    def _decode_from_here(self, start: float) -> Iterator[TimedFrame]:
        # AVI stores only the order of decoding, which runs ahead of showing by the frames that the decoder holds back.
        reorder_depth = self.stream.cctx.reorder_depth if self.container.format.name == "avi" else None
        time = -1 / self.rate
        for frame in self.container.decode(self.stream):
            timestamp = frame.pts if reorder_depth is None else frame.dts
            if timestamp is None:
                time += 1 / self.rate
            else:
                time = (timestamp - self._first_timestamp) * self._time_base - (reorder_depth or 0) / self.rate
            if frame.is_corrupt and time > start - 1 / self.rate:
                raise BrokenEpisode(f"{self.path} is damaged or cut short at {time:.2f} s")
            yield time, frame

    def hash_span(self, start: float, stop: float) -> str | None:
        """Returns a hash of what decides the frames from `start` up to `stop` seconds, wherever in a file they lie.

        It decodes only one frame. It returns None if the file's times do not say which packets those frames need.
        """
        first = next(self.decode(start + 1 / self.rate), None)
        if first is None or self.container.format.name == "avi":
            return None
        # The one frame stands for all that the header says about colour, shape and rotation.
        key_time, frame = first
        header = self.pixels(frame).tobytes() + (self.stream.cctx.extradata or b"")
        target = max(0, key_time - MAX_REORDER / self.rate)
        self.container.seek(self._first_timestamp + int(target / self._time_base), stream=self.stream)
        packets: list[bytes] = []  # in the order of decoding, from the last key frame that is not after `start`
        needed = 0
        for packet in filter(lambda packet: packet.size, self.container.demux(self.stream)):
            if packet.pts is None:
                return None
            time = (packet.pts - self._first_timestamp) * self._time_base
            if time > stop + MAX_REORDER / self.rate:
                break
            is_start = packet.is_keyframe and time < start + 1 / self.rate
            if is_start:
                packets.clear()
            if is_start or packets:
                packets.append(
                    b"%d %b" % (round(100 * (time - start) * self.rate), hash_bytes([bytes(packet)]).encode())
                )
                needed = len(packets) if time < stop else needed
        return hash_bytes([header, *packets[:needed]]) if needed else None

    def nearest(self, times: Sequence[float]) -> Iterator[TimedFrame]:
        """Yields the nearest frame to each of the ascending `times`, with its own time."""
        frames = self.decode(times[0])
        current = next(frames, None)
        following = next(frames, None)
        if current is None:
            raise BrokenEpisode(f"{self.path} has no frame at {times[0]:.2f} s; is it cut short?")
        for time in times:
            # The margin settles ties alike, however the two times were rounded.
            while following and following[0] - time < time - current[0] - 1e-6:
                current = following
                following = next(frames, None)
            duration = max((current[1].duration or 0) * self._time_base, 1 / self.rate)
            if following is None and time > current[0] + 2 * duration:
                raise BrokenEpisode(f"{self.path} is cut short: it has no frame at {time:.2f} s")
            yield current

    def pixels(self, frame: av.VideoFrame) -> np.ndarray:
        """Returns `frame` as a player shows it, uint8 [height, width, 4].

        The fourth channel makes converting and resizing a third faster.
        """
        width = min(max(1, round(frame.width * self._pixel_aspect)), MAX_STRETCH * frame.width)
        image = self._reformatter.reformat(frame, width, format="rgba", threads=1).to_ndarray()
        # `frame.side_data` would make a reference cycle, and so keep the frame until the collector runs.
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
            image = image.transpose(1, 0, 2)
            a = c
            d = b
        if d < 0:
            image = image[::-1]
        return image[:, ::-1] if a < 0 else image


@contextmanager
def open_video(folder: SourceFolder, path: str, threads: int = 1) -> Iterator[Video]:
    """Opens the video `path` in `folder`, with that many decoder `threads`. Damage raises `BrokenEpisode`."""
    if not folder.files[path].size:
        raise BrokenEpisode(f"{path} is empty")
    with (
        folder.open(path) as file,
        parsing(path),
        av.open(file, "r", container_options=_CONTAINERS) as container,
    ):
        yield Video(container, path, threads)
