"""Reads LeRobot datasets, with cameras as video files or as images in the tables."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import NONE, SourceSettings
from wamkit.data_prep.sources.base import SourceReader, same_rate
from wamkit.data_prep.sources.episodes import (
    BrokenEpisode,
    EpisodeRows,
    FrameRequest,
    Frames,
    SourceEpisode,
    join_columns,
    parsing,
)
from wamkit.data_prep.sources.folder import SourceFolder
from wamkit.data_prep.sources.lerobot_meta import (
    BOOKKEEPING,
    INFO,
    VideoSpan,
    read_entries,
    read_info,
    read_tasks,
    video_columns,
)
from wamkit.data_prep.sources.lerobot_video import Timeline, frames_by_timestamp, frames_in_order
from wamkit.data_prep.sources.names import choose_columns, declared_names, join_names
from wamkit.data_prep.sources.pictures import decode_image, to_rgb
from wamkit.data_prep.sources.table import numbers, open_table, read_cells, read_columns
from wamkit.data_prep.sources.video import is_video, open_video

_DATASET_FILE = re.compile(r"meta/(info|tasks|episodes)[./].*|(?!meta/).*(\.parquet|/.*\.(png|jpe?g))")
_ACTION_OR_STATE = ("action", "state", "observation.state")
_MATCH = "prepare.match_frames=order pairs them one by one, and =timestamp goes by the rows' timestamps"


class LeRobotReader(SourceReader):
    divisible = False  # frames are counted from an episode's start
    action_dim = 0
    state_dim = 0

    @classmethod
    def find_datasets(cls, folder: SourceFolder) -> list[SourceFolder]:
        info_files = [path for path in folder.files if f"/{path}".endswith(f"/{INFO}")]
        return folder.split(path.removesuffix(INFO).rstrip("/") for path in info_files)

    @classmethod
    def files_to_read(cls, dataset: SourceFolder) -> SourceFolder:
        return dataset.only(lambda path: is_video(path) or _DATASET_FILE.fullmatch(path))

    def __init__(self, folder: SourceFolder, settings: SourceSettings) -> None:
        super().__init__(folder, settings)
        self.info = read_info(folder)
        self.format, self.fps = f"LeRobot {self.info.codebase_version}", self.info.fps
        pictures = {name: feature for name, feature in self.info.features.items() if feature.is_picture}
        self.cameras = [name for name, feature in pictures.items() if feature.is_colour(name)]
        self.depth_cameras = [name for name in pictures if name not in self.cameras]
        self.entries, self.tasks = read_entries(folder, self.info), read_tasks(folder)
        self.timelines = {name: Timeline(self.entries, name, self.info.fps) for name in pictures}
        stored = self._stored_columns()
        recorded = dict.fromkeys([*self.info.features, *stored, *self._video_folders()])
        self.columns = [name for name in recorded if name not in (*pictures, *BOOKKEEPING)]
        self.options = {"match_frames": settings.match_frames}
        self.fallback = settings.instruction or ""
        listed = [entry.instruction or self.fallback for entry in self.entries.values()]
        self.instructions = list(dict.fromkeys([*(text or self.fallback for text in self.tasks.values()), *listed]))
        if not (self.tasks and all(self.tasks.values()) and "task_index" in stored):
            self.without_instruction = sum(not entry.instruction for entry in self.entries.values())
        self._choose_columns(stored)
        self._sizes: dict[str, int] = {}
        self._last: tuple[str, pa.Table] = ("", None)  # a v3 table holds many episodes
        self._measure_columns()

    def _choose_columns(self, stored: Sequence[str]) -> None:
        features = [(name, feature) for name, feature in self.info.features.items() if not feature.is_picture]
        numeric = [
            name for name, feature in features if feature.dtype.startswith(("float", "int", "uint", "bool", "double"))
        ]
        # Demos must not pass for action-free video because info.json misdescribes or omits a column.
        numeric += [name for name in stored if name.startswith(_ACTION_OR_STATE) or "action" in name.split(".")]
        columns = [name for name in dict.fromkeys(numeric) if name not in BOOKKEEPING]
        vectors = [name for name in columns if not name.startswith(("next.", "annotation.", "is_"))]
        # Going without is assumed only where no column could be meant.
        could_be_state = any("state" in name or name.startswith("observation") for name in vectors)
        usual = "state" if "state" in columns and "observation.state" not in columns else "observation.state"
        given, origin = self.settings, self.folder.url
        could_be_action = any(not name.startswith(("observation", "state")) for name in vectors)
        action = "actions" if "actions" in columns and "action" not in columns else "action"
        self.action = choose_columns("action", given.action, [action if could_be_action else NONE], columns, origin)
        self.state = choose_columns("state", given.state, [usual if could_be_state else NONE], columns, origin)

    def _stored_columns(self) -> list[str]:
        for entry in self.entries.values():
            if entry.table and entry.table.path in self.folder.files:
                with suppress(BrokenEpisode), open_table(self.folder, entry.table.path) as file:
                    return list(file.schema_arrow.names)
        return []

    def _video_folders(self) -> list[str]:
        """Cameras that have files, whether or not info.json declares them."""
        folders = {name for path in filter(is_video, self.folder.files) for name in path.split("/")[1:-1]}
        return sorted(name for name in folders if not name.startswith("chunk"))

    def value_names(self, kind: str) -> tuple[str, ...]:
        columns = {}
        for column in self.action if kind == "action" else self.state:
            feature = self.info.features.get(column)
            columns[column] = declared_names(feature.names) if feature else []
        if len(columns) > 1:
            columns |= {column: [column] for column in columns if not columns[column] and self._sizes.get(column) == 1}
        # Many sets give a whole vector one name, such as `actions`.
        return join_names(columns) if all(len(columns[name]) == self._sizes.get(name) for name in columns) else ()

    def _measure_columns(self) -> None:
        """From the first table that has them, since the shapes in info.json are not always true."""
        problem = None
        for number, entry in self.entries.items():
            if entry.table and entry.table.path in self.folder.files:
                try:
                    table = self._table(number)
                    self._sizes = {name: numbers(table, name).shape[1] for name in [*self.action, *self.state]}
                except BrokenEpisode as error:
                    problem = problem or f"episode {number}: {error}"
                    continue
                self.action_dim = sum(self._sizes[name] for name in self.action)
                self.state_dim = sum(self._sizes[name] for name in self.state)
                self._last = ("", None)
                return
        if problem:
            raise UserError(f"{self.folder.url} has no usable episode; {problem}")

    def episodes(self, cameras: Sequence[str], fps: float) -> list[SourceEpisode]:
        videos = [camera for camera in cameras if self.info.features[camera].dtype == "video"]
        if absent := [camera for camera in videos if not self._has_files(camera)]:
            for camera in absent:
                self._refuse_unplaced(camera)
            others = [camera for camera in self.cameras if self._has_files(camera)]
            remedy = (
                f"choose among {format_list(others)} with prepare.cameras" if others else "is the download complete?"
            )
            raise UserError(f"{self.folder.url} has no video files for {format_list(absent)}; {remedy}")
        return [self._episode(number, videos) for number in self.entries]

    def _has_files(self, camera: str) -> bool:
        spans = (entry.videos.get(camera) for entry in self.entries.values())
        return self.info.features[camera].dtype != "video" or any(s and s.path in self.folder.files for s in spans)

    def _refuse_unplaced(self, camera: str) -> None:
        """For a camera whose videos are there, but not where the metadata leads."""
        there = sorted(path for path in filter(is_video, self.folder.files) if camera in path.split("/"))
        spans = [entry.videos[camera] for entry in self.entries.values() if camera in entry.videos]
        if there and spans:
            raise UserError(
                f"{self.folder.url} has videos such as {there[0]}, but its metadata leads to {spans[0].path}; "
                "correct video_path in meta/info.json, or the file numbers in meta/episodes"
            )
        if self.entries and not spans:
            raise UserError(
                f"{self.folder.url}: meta/episodes does not say where in the videos each episode lies; "
                f"it needs the columns {format_list(video_columns(camera))}"
            )

    def _episode(self, number: int, videos: Sequence[str]) -> SourceEpisode:
        entry = self.entries[number]
        files = tuple(span.path for span in (entry.table, *map(entry.videos.get, videos)) if span)
        problems = [] if entry.table else ["it has no rows"]
        for camera in videos:
            if camera not in entry.videos:
                problems.append(f"meta/episodes does not say where its video of {camera} is")
            if (other := self.timelines[camera].overlaps.get(number)) is not None:
                problems.append(f"meta/episodes gives it and episode {other} the same frames of {camera}")
        problems += [f"{path} is missing" for path in files if path not in self.folder.files]
        problems += [f"{path} is empty" for path in files if path in self.folder.files and not self._size(path)]
        length = entry.length
        if entry.table and not problems and (length is None or entry.table.stop is not None):
            try:
                length = self._count_rows(entry.table)
                self._check_length(number, length)
            except BrokenEpisode as error:
                problems.append(str(error))
        return SourceEpisode(number, f"episode {number}", length or 0, files, "; ".join(problems) or None)

    def _size(self, path: str) -> int:
        return self.folder.files[path].size

    def _count_rows(self, span: VideoSpan) -> int:
        if span.stop is not None:
            return int(span.stop - span.start)
        with open_table(self.folder, span.path) as file:
            return int(file.metadata.num_rows)

    def _check_length(self, number: int, rows: int) -> None:
        entry = self.entries[number]
        if entry.table and entry.length not in (None, rows):
            raise BrokenEpisode(f"{entry.table.path} has {rows} rows of it, but meta/episodes says {entry.length}")

    def _table(self, number: int) -> pa.Table:
        span = self.entries[number].table
        assert span is not None
        path, table = self._last  # taken at once, since two episodes are read at a time
        if path != span.path:
            table = read_columns(self.folder, span.path, [*self.action, *self.state, *BOOKKEEPING])
            self._last = span.path, table
        table = table if span.stop is None else table[int(span.start) : int(span.stop)]
        if not len(table):
            raise BrokenEpisode(f"{span.path} has no rows")
        return table

    def rows(self, episode: SourceEpisode) -> EpisodeRows:
        table = self._table(episode.number)
        self._check_length(episode.number, len(table))
        self._check_clock(table)
        instructions = [self.entries[episode.number].instruction or self.fallback] * len(table)
        if self.tasks and "task_index" in table.column_names:
            indices = numbers(table, "task_index")[:, 0].tolist()
            instructions = [self._instruction(index) for index in indices]
        actions = join_columns({name: numbers(table, name) for name in self.action}, episode.length)
        states = join_columns({name: numbers(table, name) for name in self.state}, episode.length)
        return EpisodeRows(instructions[0], instructions, actions, states)

    def _instruction(self, index: int) -> str:
        if index not in self.tasks:
            raise BrokenEpisode(f"meta/tasks has no task_index {index:g}")
        return self.tasks[index] or self.fallback

    def _check_clock(self, table: pa.Table) -> None:
        if "frame_index" in table.column_names and (np.diff(numbers(table, "frame_index")[:, 0]) < 0).any():
            raise BrokenEpisode("its rows are not in the order of frame_index")
        if self.settings.match_frames == "strict" and "timestamp" in table.column_names and len(table) > 1:
            step = np.median(np.diff(numbers(table, "timestamp")[:, 0]))
            # Wide, since some recorders write the time of a wall clock.
            if step > 0 and not 0.85 < step * self.info.fps < 1.15:
                raise BrokenEpisode(
                    f"its timestamps run at {1 / step:.4g} fps, but info.json says {self.info.fps:g}; correct that, "
                    "or keep it with prepare.match_frames=order"
                )

    def frames(self, camera: str, request: FrameRequest) -> Frames:
        episode, wanted = request.episode, request.wanted
        entry = self.entries[episode.number]
        if camera in entry.videos:
            with open_video(self.folder, entry.videos[camera].path, request.threads) as video:
                if self.settings.match_frames == "strict" and not same_rate(video.rate, self.info.fps):
                    raise BrokenEpisode(
                        f"{video.path} runs at {video.rate:.4g} fps, but the rows at {self.fps:g}; {_MATCH}"
                    )
                span = self.timelines[camera].locate(video, entry.videos[camera], episode.length)
                if self.settings.match_frames == "timestamp":
                    timestamps = numbers(self._table(episode.number), "timestamp")[list(wanted), 0]
                    yield from frames_by_timestamp(video, span, timestamps, self.info.fps)
                else:
                    yield from frames_in_order(video, span, episode.length, wanted)
            return
        assert entry.table is not None
        rows = [int(entry.table.start) + frame for frame in wanted]
        for frame, cell in zip(wanted, read_cells(self.folder, entry.table.path, camera, rows), strict=True):
            with parsing(f"frame {frame} of {camera} in {entry.table.path}", OverflowError, TypeError):
                image = (
                    to_rgb(np.array(cell, np.uint8))
                    if isinstance(cell, list)
                    else decode_image(self._image_bytes(cell))
                )
            yield image

    def _image_bytes(self, cell: object) -> bytes:
        content = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
        if isinstance(content, bytes):
            return content
        if isinstance(content, str) and (path := posixpath.normpath(content)) in self.folder.files:
            return self.folder.read_bytes(path)
        raise BrokenEpisode(f"an image is neither in its table nor a file inside the dataset: {content!r:.100}")
