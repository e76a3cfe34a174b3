"""The records that a reader returns for an episode, and the error for an episode that is broken."""

import hashlib
import traceback
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import av
import numpy as np
import pyarrow as pa
from PIL import Image

from wamkit.configs.errors import UserError

# Each frame is uint8 [height, width, 3 or 4]. It is RGB, and a fourth channel is ignored.
Frames = Generator[np.ndarray, None, None]
KINDS = ("action", "state")


class BrokenEpisode(UserError):
    """A fault in one episode's data. It stops `wam prepare`, unless `prepare.skip_broken` leaves the episode out.

    Do not raise it for a failing disk or network, since good episodes would then be skipped.
    """


class SourceEpisode(NamedTuple):
    """One episode of a source, as it is listed before any of it is decoded.

    Attributes:
        number: Its number in the source. Numbers ascend, and may have gaps.
        name: What messages call it, such as its file's path.
        length: Its number of frames.
        files: The paths of the files that hold it. When one changes, an unfinished job encodes the episode again.
        problem: Why it is broken, if that is already known.
    """

    number: int
    name: str
    length: int
    files: tuple[str, ...] = ()
    problem: str | None = None


class EpisodeRows(NamedTuple):
    """All of an episode but its images. Row t holds the state at frame t and the action that was taken next.

    Attributes:
        task: The name by which few-shot and held-out splits group episodes. It is often the instruction.
        instructions: The instruction at each frame.
        actions: [frames, action size] in the robot's units, or None for action-free video.
        states: [frames, state size] in the robot's units, or None.
        flags: Columns such as `success` or `reward`, by name. Each is one number, or an array with one for each frame.
    """

    task: str
    instructions: Sequence[str]
    actions: np.ndarray | None = None
    states: np.ndarray | None = None
    flags: Mapping[str, np.ndarray | float] = {}

    def values(self, kind: str) -> np.ndarray | None:
        """Returns the actions if `kind` is `action`, and the states if it is `state`."""
        return self.actions if kind == "action" else self.states


class FrameRequest(NamedTuple):
    """The frames of one episode that a reader is asked for.

    Attributes:
        episode: One of the episodes that the reader listed.
        wanted: The frame numbers, in ascending order.
        fps: The frame rate of the shards. Only a reader that resamples video needs it.
        threads: How many threads a video decoder may use.
    """

    episode: SourceEpisode
    wanted: Sequence[int]
    fps: float
    threads: int = 1


@contextmanager
def parsing(path: str, *extra_errors: type[Exception]) -> Iterator[None]:
    """Turns a library's complaint about the content of the file at `path` into `BrokenEpisode`."""
    content_errors = (OSError, ValueError, SyntaxError, pa.ArrowException, Image.DecompressionBombError, *extra_errors)
    try:
        yield
    except av.FFmpegError as error:
        raise BrokenEpisode(f"{path} is damaged or cut short ({error.strerror})") from None
    except content_errors as error:
        if isinstance(error, MemoryError | FileNotFoundError | PermissionError) or getattr(error, "errno", None):
            raise
        raise BrokenEpisode(f"{path} is damaged or cut short ({str(error).strip():.200})") from None


def hash_bytes(pieces: Iterable[bytes]) -> str:
    """Returns one hash of all `pieces`, in their order."""
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece)
    return total.hexdigest()


def clear_tracebacks(error: BaseException | None) -> None:
    """Frees the local variables in the tracebacks of `error`.

    The garbage collector could otherwise free their h5py objects on s3fs's thread, which deadlocks a read.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def join_columns(columns: dict[str, np.ndarray], length: int) -> np.ndarray | None:
    """Returns `columns` side by side as float32 [length, values], or None if there are none.

    Raises:
        BrokenEpisode: A column lacks a finite entry for one of the `length` frames.
    """
    parts = []
    for name, values in columns.items():
        if len(values) != length:
            raise BrokenEpisode(f"{name} has {len(values)} rows for {length} frames")
        with np.errstate(over="ignore"):
            part = values.reshape(length, -1).astype(np.float32)
        finite = np.isfinite(part).all(1)
        if not finite.all():
            raise BrokenEpisode(f"{name} is NaN, infinite or missing at frame {finite.argmin()}")
        parts.append(part)
    return np.hstack(parts) if parts else None
