"""What every reader of a dataset gives."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import av
import numpy as np
import pyarrow as pa
from PIL import Image

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import NONE, SourceSettings
from wamkit.data_prep.sources.folder import Folder
from wamkit.data_prep.sources.names import match_names

Frames = Generator[np.ndarray, None, None]  # uint8 [height, width, 3 or 4]: RGB, and perhaps a channel to ignore
KINDS = ("action", "state")

# What LIBERO's and RoboTwin's own files call the cameras of the paper's datasets.
_SYNONYMS = {
    "agentview_rgb": "image",
    "eye_in_hand_rgb": "wrist_image",
    "head_camera": "cam_high",
    "cam_head": "cam_high",
    "left_camera": "cam_left_wrist",
    "right_camera": "cam_right_wrist",
}


class BrokenEpisode(UserError):
    """A fault in one episode's data, which may be skipped on request. A failing disk or network is not one."""


class SourceEpisode(NamedTuple):
    number: int
    name: str
    length: int
    files: tuple[str, ...]
    problem: str | None = None  # known before any decoding


class EpisodeRows(NamedTuple):
    """An episode without its pictures. Each field but the task has an entry for each frame."""

    task: str
    instructions: Sequence[str]
    actions: np.ndarray | None = None
    states: np.ndarray | None = None

    def values(self, kind: str) -> np.ndarray | None:
        return self.actions if kind == "action" else self.states


class FrameRequest(NamedTuple):
    episode: SourceEpisode
    wanted: Sequence[int]  # ascending frame numbers
    fps: float
    threads: int = 1  # for a video's decoder


class SourceReader(ABC):
    """Making one reads a dataset's metadata. It is pickled for other processes, so it keeps no file open."""

    divisible: ClassVar[bool] = True  # whether `frames` reaches the middle of a long episode quickly
    format: str
    fps: float | None = None  # None if neither the files nor the settings give one
    cameras: Sequence[str] = ()
    depth_cameras: Sequence[str] = ()  # used only where the settings name them
    columns: Sequence[str] = ()  # all else that it records for each frame
    action: Sequence[str] = ()  # the columns that are joined
    state: Sequence[str] = ()
    action_dim = 0
    state_dim = 0
    instructions: Sequence[str]  # each once
    without_instruction = 0  # episodes that have none of their own
    options: Mapping[str, object] = {}  # whatever else decides its frames and values

    def __init__(self, folder: Folder, settings: SourceSettings) -> None:
        self.folder = folder
        self.settings = settings
        self.orders: dict[str, list[int]] = {}  # for the action or the state, which of its values goes where

    def size(self, kind: str) -> int:
        return self.action_dim if kind == "action" else self.state_dim

    def own_names(self, kind: str) -> tuple[str, ...]:
        """What the files call each value of the action or the state; empty if they do not say."""
        return ()

    def names(self, kind: str) -> tuple[str, ...]:
        """Those that the settings give, or else its own, in the order of `checked_rows`."""
        given, size = getattr(self.settings, f"{kind}_names"), self.size(kind)
        if given and size and len(given) != size:
            raise UserError(f"prepare.{kind}_names has {len(given)} names, but {self.folder.url} has {size} values")
        names = given if given and size else self.own_names(kind)
        return tuple(names[position] for position in self.orders.get(kind, range(len(names))))

    def match_order(self, kind: str, wanted: Sequence[str], name: str, other: str) -> None:
        """Has `checked_rows` give the values in the order of `other`'s names. `name` is this source's."""
        if order := match_names(kind, self.names(kind), wanted, name, other):
            self.orders[kind] = order

    def checked_rows(self, episode: SourceEpisode) -> EpisodeRows:
        """`rows`, with as many values as the first episode has, in the matched order."""
        rows, ordered = self.rows(episode), {}
        for kind in KINDS:
            values = rows.values(kind)
            if values is not None and values.shape[1] != self.size(kind):
                raise BrokenEpisode(
                    f"its {kind} has {values.shape[1]} values, and the first episode's {self.size(kind)}"
                )
            ordered[kind] = None if values is None else values[:, self.orders.get(kind, slice(None))]
        return rows._replace(actions=ordered["action"], states=ordered["state"])

    def choose_cameras(self) -> list[str]:
        """The cameras that the settings name, or else all."""
        if not (self.cameras or self.settings.cameras):
            depth = f"; prepare.cameras can name {format_list(self.depth_cameras)}" if self.depth_cameras else ""
            raise UserError(f"{self.folder.url} has no colour camera{depth}")
        return [self.find_camera(name) for name in self.settings.cameras or self.cameras if name != NONE]

    def find_camera(self, name: str) -> str:
        if found := match_camera(name, self.cameras) or match_camera(name, self.depth_cameras):
            return found
        raise UserError(
            f"{self.folder.url} has no colour camera {name}; set prepare.cameras to some of {format_list(self.cameras, 20)}, "
            f"in the order of the tiles, with {NONE} for a tile to leave empty"
        )

    @abstractmethod
    def episodes(self, cameras: Sequence[str], fps: float) -> list[SourceEpisode]:
        """In ascending order, with what is known to be wrong with each."""

    @abstractmethod
    def rows(self, episode: SourceEpisode) -> EpisodeRows: ...

    @abstractmethod
    def frames(self, camera: str, request: FrameRequest) -> Frames:
        """The wanted frames. Run it to its end: the last checks are there."""


def match_camera(name: str, cameras: Sequence[str]) -> str | None:
    """The one of `cameras` with that name, or the only one that it is short or another word for."""

    def plain(camera: str) -> str:
        last = camera.rpartition(".")[2]
        return _SYNONYMS.get(last, last)

    alike = [camera for camera in cameras if plain(camera) == plain(name)]
    return name if name in cameras else alike[0] if len(alike) == 1 else None


@contextmanager
def parsing(path: str, *also: type[Exception]) -> Iterator[None]:
    """Turns a library's complaint about the content of that file into `BrokenEpisode`."""
    try:
        yield
    except av.FFmpegError as error:
        raise BrokenEpisode(f"{path} is damaged or cut short ({error.strerror})") from None
    except (OSError, ValueError, SyntaxError, pa.ArrowException, Image.DecompressionBombError, *also) as error:
        if isinstance(error, MemoryError | FileNotFoundError | PermissionError) or getattr(error, "errno", None):
            raise
        raise BrokenEpisode(f"{path} is damaged or cut short ({str(error).strip():.200})") from None


def let_go(error: BaseException | None) -> None:
    """Left to the collector, h5py objects in a traceback may be freed on s3fs's thread, which deadlocks a read."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def choose_columns(
    kind: str, given: Sequence[str] | None, usual: Sequence[str], candidates: Collection[str], origin: str
) -> list[str]:
    """The columns to join into the action or the state (`kind`): those `given`, or else the `usual` ones."""
    chosen = list(usual if given is None else given)
    if chosen == [NONE]:
        return []
    if missing := [name for name in chosen if name not in candidates]:
        raise UserError(
            f"{origin} has no column {format_list(missing)}; set prepare.{kind} to one or several of "
            f"{format_list(candidates, 40) or 'its columns'}, or to {NONE}"
        )
    return chosen


def join_columns(columns: dict[str, np.ndarray], length: int) -> np.ndarray | None:
    """float32 [length, values], after checking that each column has a finite entry for every frame."""
    parts = []
    for name, values in columns.items():
        if len(values) != length:
            raise BrokenEpisode(f"{name} has {len(values)} rows for {length} frames")
        with np.errstate(over="ignore"):
            parts.append(values.reshape(length, -1).astype(np.float32))
        if not (finite := np.isfinite(parts[-1]).all(1)).all():
            raise BrokenEpisode(f"{name} is NaN, infinite or missing at frame {finite.argmin()}")
    return np.hstack(parts) if parts else None


def same_rate(a: float, b: float) -> bool:
    """29.97 counts as 30."""
    return abs(a - b) <= 0.01 * max(a, b)
