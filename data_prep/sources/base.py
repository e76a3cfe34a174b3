"""The base class of source readers, which is also the extension point for other formats."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.extensions import ExtensionPoint
from wamkit.configs.prepare import NONE, SourceSettings
from wamkit.data_prep.sources import checks
from wamkit.data_prep.sources.episodes import BrokenEpisode, EpisodeRows, FrameRequest, Frames, SourceEpisode
from wamkit.data_prep.sources.folder import SourceFolder
from wamkit.data_prep.sources.names import match_names

ASSUMED_FPS = 30  # for listing the episodes of a source whose rate is still unknown

# LIBERO's and RoboTwin's own files have other names for the cameras than the paper's datasets have.
_SYNONYMS = {
    "agentview_rgb": "image",
    "eye_in_hand_rgb": "wrist_image",
    "head_camera": "cam_high",
    "cam_head": "cam_high",
    "left_camera": "cam_left_wrist",
    "right_camera": "cam_right_wrist",
    "exterior_1_left": "exterior_image_1_left",
    "exterior_2_left": "exterior_image_2_left",
    "wrist_left": "wrist_image_left",
}


class SourceReader(ABC):
    """Reads one dataset of one format. docs/extending/readers.md has an example.

    A subclass sets `cameras`, and defines `find_datasets`, `episodes`, `rows` and `frames`. It may set the attributes
    on the class or in `__init__`. A reader is pickled for other processes and is called from several threads at once,
    so it must keep no file open.

    Args:
        folder: The files of one dataset that `find_datasets` returned.
        settings: The `prepare` settings for this source.

    Attributes:
        cameras: The names of the colour cameras.
        fps: The frame rate. If it is None, the user gives it with `prepare.fps`.
        format: The name that `wam inspect` shows for the format.
        instructions: Every instruction, each once. If it is not set, the rows of all episodes are read to find them.
        without_instruction: How many episodes have no instruction of their own.
        action_dim: The size of an action, or 0. If it is not set, it is taken from the first episode.
        state_dim: The same for the state.
        action: The names of the columns that are joined into the action, for a format that offers a choice.
        state: The same for the state.
        columns: The names of all that the files record for each frame, apart from images.
        depth_cameras: The cameras that are used only if `prepare.cameras` names them.
        options: Whatever else decides the frames and values, as JSON. If it changes, unfinished work is done again.
        divisible: Whether `frames` reaches the middle of a long episode quickly, so that processes can share one.
    """

    cameras: Sequence[str] = ()
    fps: float | None = None
    format: str = "custom"
    instructions: Sequence[str]
    without_instruction: int = 0
    action_dim: int
    state_dim: int
    action: Sequence[str] = ()
    state: Sequence[str] = ()
    columns: Sequence[str] = ()
    depth_cameras: Sequence[str] = ()
    options: Mapping[str, object] = {}
    divisible: ClassVar[bool] = True

    def __init__(self, folder: SourceFolder, settings: SourceSettings) -> None:
        self.folder = folder
        self.settings = settings
        # For the action and the state, the position in the files of each value that is stored.
        self.orders: dict[str, list[int]] = {}

    @classmethod
    @abstractmethod
    def find_datasets(cls, folder: SourceFolder) -> Iterable[SourceFolder]:
        """Finds the datasets of this format among the files of a source.

        Args:
            folder: All files below the URL that the user named.

        Returns:
            A folder for each dataset, made with `folder.only` or `folder.split`. Empty ones are ignored. No other
            reader gets their files.
        """

    @classmethod
    def files_to_read(cls, dataset: SourceFolder) -> SourceFolder:
        """Returns those files of a found `dataset` that matter. A change to any other is no change to the source."""
        return dataset

    @abstractmethod
    def episodes(self, cameras: Sequence[str], fps: float) -> list[SourceEpisode]:
        """Lists the episodes, in ascending order of their numbers.

        Args:
            cameras: The cameras that will be read, for a reader that checks that their files are there.
            fps: The frame rate of the shards, for a reader that resamples video.
        """

    @abstractmethod
    def rows(self, episode: SourceEpisode) -> EpisodeRows:
        """Returns the task, instructions, actions and states of `episode`, or raises `BrokenEpisode`."""

    @abstractmethod
    def frames(self, camera: str, request: FrameRequest) -> Iterable[np.ndarray]:
        """Yields an upright RGB image of `camera`, uint8 [height, width, 3], for each number in `request.wanted`.

        It is run to its end, so it may still raise `BrokenEpisode` after the last frame.
        """

    def value_names(self, kind: str) -> tuple[str, ...]:
        """Returns what the files call each value of `kind`, which is `action` or `state`. By default it is empty."""
        return ()

    def video_hash(self, camera: str, episode: SourceEpisode) -> str:
        """Returns a string that changes whenever the frames of `camera` in `episode` do. It should not decode them.

        When a source has changed, only the episodes with a new hash are encoded. This default goes by the episode's
        name and the bytes of its `files`, and holds only until a file that belongs to no episode changes.
        """
        return repr([episode.name, *(self.folder.hash(path) for path in episode.files if path in self.folder.files)])

    # wamkit calls the methods below, and a subclass has no need to change them.

    @property
    def has_own_hash(self) -> bool:
        """Whether the reader defines `video_hash`."""
        return type(self).video_hash is not SourceReader.video_hash

    def checked_episodes(self, cameras: Sequence[str], fps: float) -> list[SourceEpisode]:
        """Returns the result of `episodes`, checked."""
        return checks.check_episodes(self, self.episodes(cameras, fps))

    def checked_frames(self, camera: str, request: FrameRequest) -> Frames:
        """Yields the result of `frames`, checked. Run it to its end, where the last checks are made."""
        yield from checks.check_frames(self, request, self.frames(camera, request))

    def checked_rows(self, episode: SourceEpisode) -> EpisodeRows:
        """Returns the result of `rows`, checked, with the settings applied and the values in the matched order."""
        rows = checks.check_rows(self, episode, self.rows(episode))
        fallback = self.settings.instruction
        if fallback and not all(rows.instructions):
            rows = rows._replace(task=rows.task or fallback, instructions=[t or fallback for t in rows.instructions])
        return rows._replace(actions=self._ordered(rows, "action"), states=self._ordered(rows, "state"))

    def _ordered(self, rows: EpisodeRows, kind: str) -> np.ndarray | None:
        if getattr(self.settings, kind) == (NONE,):
            return None
        values = rows.values(kind)
        size = 0 if values is None else values.shape[1]
        if size != self.size(kind):
            raise BrokenEpisode(f"its {kind} has {size} values, and the first episode's {self.size(kind)}")
        return None if values is None or not size else values[:, self.orders.get(kind, slice(None))]

    def size(self, kind: str) -> int:
        """Returns the number of values of `kind`, which is `action` or `state`."""
        return self.action_dim if kind == "action" else self.state_dim

    def names(self, kind: str) -> tuple[str, ...]:
        """Returns the names of the values of `kind`, from the settings or else the files, in the matched order."""
        size = self.size(kind)
        if not size:
            return ()
        configured = getattr(self.settings, f"{kind}_names")
        if configured and len(configured) != size:
            raise UserError(
                f"prepare.{kind}_names has {len(configured)} names, but {self.folder.url} has {size} values"
            )
        names = configured or self.value_names(kind)
        if names and len(names) != size:
            raise checks.reader_fault(self, f"value_names() gave {len(names)} names for {size} {kind} values")
        return tuple(names[position] for position in self.orders.get(kind, range(len(names))))

    def match_order(self, kind: str, wanted: Sequence[str], name: str, other: str) -> None:
        """Makes `checked_rows` return the values of `kind` in the order of the `wanted` names.

        In an error, `name` stands for this source, and `other` for the source or model that `wanted` is from.
        """
        if order := match_names(kind, self.names(kind), wanted, name, other):
            self.orders[kind] = order

    def choose_cameras(self) -> list[str]:
        """Returns the cameras that the settings name, or else all colour cameras."""
        if not (self.cameras or self.settings.cameras):
            depth = f"; prepare.cameras can name {format_list(self.depth_cameras)}" if self.depth_cameras else ""
            raise UserError(f"{self.folder.url} has no colour camera{depth}")
        return [self.find_camera(name) for name in self.settings.cameras or self.cameras if name != NONE]

    def find_camera(self, name: str) -> str:
        """Returns this source's own name for the camera `name`, or raises `UserError`."""
        if found := match_camera(name, self.cameras) or match_camera(name, self.depth_cameras):
            return found
        raise UserError(
            f"{self.folder.url} has no colour camera {name}; set prepare.cameras to some of "
            f"{format_list(self.cameras, 20)}, in the order of the tiles, with {NONE} for a tile to leave empty"
        )


READERS: ExtensionPoint[SourceReader] = ExtensionPoint("wamkit.readers", SourceReader)


def match_camera(name: str, cameras: Sequence[str]) -> str | None:
    """Returns the one of `cameras` that `name` means: exactly, by its last word, or by a synonym. Otherwise None."""
    if name in cameras:
        return name
    similar = [camera for camera in cameras if short_name(camera) == short_name(name)]
    return similar[0] if len(similar) == 1 else None


def short_name(camera: str) -> str:
    """Returns the last word of the name of `camera`, or the usual synonym of that word."""
    last_word = camera.rpartition(".")[2]
    return _SYNONYMS.get(last_word, last_word)


def same_rate(a: float, b: float) -> bool:
    """Returns whether two frame rates are within 1%, so that 29.97 counts as 30."""
    return abs(a - b) <= 0.01 * max(a, b)
