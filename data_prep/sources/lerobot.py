"""Reads LeRobot datasets, with cameras as video files or as images in the tables."""

import re
from collections.abc import Sequence
from typing import override

import numpy as np
import pyarrow as pa

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import SourceSettings
from wamkit.data_prep.sources.base import SourceReader, same_rate
from wamkit.data_prep.sources.episodes import (
    BrokenEpisode,
    EpisodeRows,
    FrameRequest,
    Frames,
    SourceEpisode,
    join_columns,
)
from wamkit.data_prep.sources.folder import SourceFolder
from wamkit.data_prep.sources.lerobot_columns import (
    choose_action_and_state,
    read_flags,
    scalar_columns,
    stored_columns,
    video_folders,
)
from wamkit.data_prep.sources.lerobot_images import hash_table_frames, table_frames
from wamkit.data_prep.sources.lerobot_meta import BOOKKEEPING, INFO, FileSpan, read_entries, read_info, read_tasks
from wamkit.data_prep.sources.lerobot_video import (
    Timeline,
    frames_by_timestamp,
    frames_in_order,
    hash_frames,
    refuse_absent_videos,
)
from wamkit.data_prep.sources.names import declared_names, join_names
from wamkit.data_prep.sources.table import numeric_column, open_table, read_columns
from wamkit.data_prep.sources.video import is_video, open_video

_DATASET_FILE = re.compile(r"meta/(info|tasks|episodes)[./].*|(?!meta/).*(\.parquet|/.*\.(png|jpe?g))")
_MATCH_HINT = "prepare.match_frames=order pairs them one by one, and =timestamp goes by the rows' timestamps"


class LeRobotReader(SourceReader):
    """Reads a LeRobot dataset of version 2.0, 2.1 or 3.0."""

    divisible = False  # frames are counted from an episode's start
    action_dim = 0
    state_dim = 0

    @classmethod
    @override
    def find_datasets(cls, folder: SourceFolder) -> list[SourceFolder]:
        info_files = [path for path in folder.files if f"/{path}".endswith(f"/{INFO}")]
        return folder.split(path.removesuffix(INFO).rstrip("/") for path in info_files)

    @classmethod
    @override
    def files_to_read(cls, dataset: SourceFolder) -> SourceFolder:
        return dataset.only(lambda path: is_video(path) or _DATASET_FILE.fullmatch(path))

    def __init__(self, folder: SourceFolder, settings: SourceSettings) -> None:
        super().__init__(folder, settings)
        self.info = read_info(folder)
        self.format = f"LeRobot {self.info.codebase_version}"
        self.fps = self.info.fps
        pictures = {name: feature for name, feature in self.info.features.items() if feature.is_picture}
        self.cameras = [name for name, feature in pictures.items() if feature.is_colour(name)]
        self.depth_cameras = [name for name in pictures if name not in self.cameras]
        self.entries = read_entries(folder, self.info)
        self.tasks = read_tasks(folder)
        self.timelines = {name: Timeline(self.entries, name, self.info.fps) for name in pictures}
        stored = stored_columns(folder, self.entries)
        recorded = dict.fromkeys([*self.info.features, *stored, *video_folders(folder)])
        self.columns = [name for name in recorded if name not in (*pictures, *BOOKKEEPING)]
        self.options = {"match_frames": settings.match_frames}
        self.default_instruction = settings.instruction or ""
        listed = [entry.instruction or self.default_instruction for entry in self.entries.values()]
        self.instructions = list(
            dict.fromkeys([*(text or self.default_instruction for text in self.tasks.values()), *listed])
        )
        if not (self.tasks and all(self.tasks.values()) and "task_index" in stored):
            self.without_instruction = sum(not entry.instruction for entry in self.entries.values())
        self.action, self.state = choose_action_and_state(self.info, list(stored), settings, folder.url)
        self._scalars = [name for name in scalar_columns(self.info, stored) if name not in (*self.action, *self.state)]
        self._sizes: dict[str, int] = {}
        self._cached_table: tuple[str, pa.Table] = ("", None)  # a v3 table holds many episodes
        self._measure_columns()

    @override
    def value_names(self, kind: str) -> tuple[str, ...]:
        columns = {}
        for column in getattr(self, kind):
            feature = self.info.features.get(column)
            columns[column] = declared_names(feature.names) if feature else []
        if len(columns) > 1:
            columns |= {column: [column] for column in columns if not columns[column] and self._sizes.get(column) == 1}
        # Many sets give a whole vector one name, such as `actions`.
        return join_names(columns) if all(len(columns[name]) == self._sizes.get(name) for name in columns) else ()

    def _measure_columns(self) -> None:
        """Takes the columns' sizes from the first usable table, since info.json's shapes are not always true."""
        problem = None
        for number, entry in self.entries.items():
            if entry.table and entry.table.path in self.folder.files:
                try:
                    table = self._table(number)
                    self._sizes = {name: numeric_column(table, name).shape[1] for name in [*self.action, *self.state]}
                except BrokenEpisode as error:
                    problem = problem or f"episode {number}: {error}"
                    continue
                self.action_dim = sum(self._sizes[name] for name in self.action)
                self.state_dim = sum(self._sizes[name] for name in self.state)
                self._cached_table = ("", None)
                return
        if problem:
            raise UserError(f"{self.folder.url} has no usable episode; {problem}")

    @override
    def episodes(self, cameras: Sequence[str], fps: float) -> list[SourceEpisode]:
        videos = [camera for camera in cameras if self.info.features[camera].dtype == "video"]
        refuse_absent_videos(self.folder, self.info, self.entries, videos)
        return [self._episode(number, videos) for number in self.entries]

    def _episode(self, number: int, videos: Sequence[str]) -> SourceEpisode:
        entry = self.entries[number]
        files = tuple(span.path for span in (entry.table, *map(entry.videos.get, videos)) if span)
        problems = []
        if not entry.table:
            problems.append("it has no rows")
        for camera in videos:
            if camera not in entry.videos:
                problems.append(f"meta/episodes does not say where its video of {camera} is")
            other = self.timelines[camera].overlaps.get(number)
            if other is not None:
                problems.append(f"meta/episodes gives it and episode {other} the same frames of {camera}")
        problems += [f"{path} is missing" for path in files if path not in self.folder.files]
        problems += [
            f"{path} is empty" for path in files if path in self.folder.files and not self.folder.files[path].size
        ]
        length = entry.length
        if entry.table and not problems and (length is None or entry.table.stop is not None):
            try:
                length = self._count_rows(entry.table)
                self._check_length(number, length)
            except BrokenEpisode as error:
                problems.append(str(error))
        return SourceEpisode(number, f"episode {number}", length or 0, files, "; ".join(problems) or None)

    def _count_rows(self, span: FileSpan) -> int:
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
        path, table = self._cached_table  # One read, because two episodes are read at a time
        if path != span.path:
            table = read_columns(self.folder, span.path, [*self.action, *self.state, *self._scalars, *BOOKKEEPING])
            self._cached_table = span.path, table
        if span.stop is not None:
            table = table[int(span.start) : int(span.stop)]
        if not len(table):
            raise BrokenEpisode(f"{span.path} has no rows")
        return table

    @override
    def rows(self, episode: SourceEpisode) -> EpisodeRows:
        table = self._table(episode.number)
        self._check_length(episode.number, len(table))
        self._check_timestamps(table)
        instructions = [self.entries[episode.number].instruction or self.default_instruction] * len(table)
        if self.tasks and "task_index" in table.column_names:
            indices = numeric_column(table, "task_index")[:, 0].tolist()
            instructions = [self._instruction(index) for index in indices]
        actions = join_columns({name: numeric_column(table, name) for name in self.action}, episode.length)
        states = join_columns({name: numeric_column(table, name) for name in self.state}, episode.length)
        flags = read_flags(table, self._scalars) | self.entries[episode.number].flags
        return EpisodeRows(instructions[0], instructions, actions, states, flags)

    def _instruction(self, index: int) -> str:
        if index not in self.tasks:
            raise BrokenEpisode(f"meta/tasks has no task_index {index:g}")
        return self.tasks[index] or self.default_instruction

    def _check_timestamps(self, table: pa.Table) -> None:
        if "frame_index" in table.column_names and (np.diff(numeric_column(table, "frame_index")[:, 0]) < 0).any():
            raise BrokenEpisode("its rows are not in the order of frame_index")
        if self.settings.match_frames == "strict" and "timestamp" in table.column_names and len(table) > 1:
            step = np.median(np.diff(numeric_column(table, "timestamp")[:, 0]))
            # The margin is wide, since some recorders write the time of a wall clock.
            if step > 0 and not 0.85 < step * self.info.fps < 1.15:
                raise BrokenEpisode(
                    f"its timestamps run at {1 / step:.4g} fps, but info.json says {self.info.fps:g}; correct that, "
                    "or keep it with prepare.match_frames=order"
                )

    @override
    def video_hash(self, camera: str, episode: SourceEpisode) -> str:
        entry = self.entries[episode.number]
        assert entry.table is not None
        if camera not in entry.videos:
            return hash_table_frames(self.folder, entry.table, camera, self._count_rows(entry.table))
        span = entry.videos[camera]
        times = None
        if self.settings.match_frames == "timestamp":
            times = numeric_column(self._table(episode.number), "timestamp")[:, 0]
        content = None
        if span.stop is not None:  # The file is shared, and LeRobot rewrites it to add or remove an episode.
            with open_video(self.folder, span.path) as video:
                span = self.timelines[camera].locate(video, span, self._count_rows(entry.table))
                content = hash_frames(video, span, times)
        return repr([content or (self.folder.hash(span.path), *span[1:]), None if times is None else times.tolist()])

    @override
    def frames(self, camera: str, request: FrameRequest) -> Frames:
        entry = self.entries[request.episode.number]
        if camera in entry.videos:
            return self._video_frames(camera, request)
        assert entry.table is not None
        return table_frames(self.folder, entry.table, camera, request.wanted)

    def _video_frames(self, camera: str, request: FrameRequest) -> Frames:
        episode = request.episode
        span = self.entries[episode.number].videos[camera]
        with open_video(self.folder, span.path, request.threads) as video:
            if self.settings.match_frames == "strict" and not same_rate(video.rate, self.info.fps):
                raise BrokenEpisode(
                    f"{video.path} runs at {video.rate:.4g} fps, but the rows at {self.fps:g}; {_MATCH_HINT}"
                )
            span = self.timelines[camera].locate(video, span, episode.length)
            if self.settings.match_frames == "timestamp":
                timestamps = numeric_column(self._table(episode.number), "timestamp")[list(request.wanted), 0]
                yield from frames_by_timestamp(video, span, timestamps, self.info.fps)
            else:
                yield from frames_in_order(video, span, episode.length, request.wanted)
