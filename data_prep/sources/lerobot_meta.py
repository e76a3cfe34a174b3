"""The metadata of a LeRobot dataset, v2.0, v2.1 or v3.0: its features, its tasks, and where each episode lies."""

import logging
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.load import validate
from wamkit.data_prep.sources.episodes import BrokenEpisode
from wamkit.data_prep.sources.folder import SourceFolder
from wamkit.data_prep.sources.pictures import count_channels, is_depth
from wamkit.data_prep.sources.table import numeric_column, read_columns, read_records

log = logging.getLogger(__name__)

INFO = "meta/info.json"
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_FIELD = re.compile(r"\{(\w+)(?::0?(\d?)d)?\}")
_LAYOUT = re.compile(r"(index|timestamp|^length)$")
_CHUNK = re.compile(r"chunk-\d+")


class LeRobotFeature(BaseModel):
    """One column or camera, as info.json declares it."""

    dtype: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
    shape: list[int | None] | int | None = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def channels(self) -> int | None:
        """The number of channels, or None if the shape is not a picture's."""
        return count_channels(self.shape) if isinstance(self.shape, list) else None

    @property
    def is_picture(self) -> bool:
        """Whether it is a camera of any kind."""
        return self.dtype in ("video", "image") or (self.dtype == "uint8" and self.channels is not None)

    def is_colour(self, name: str) -> bool:
        """Returns whether this feature, which is called `name`, is a camera that does not record depth."""
        details = (self.video_info or {}) | (self.info or {})
        declared = any(str(details.get(key)).lower() in ("true", "1") for key in ("video.is_depth_map", "is_depth_map"))
        return self.is_picture and not declared and not is_depth(name, self.channels)


class LeRobotInfo(BaseModel):
    """The fields of meta/info.json that are used."""

    codebase_version: str = Field(coerce_numbers_to_str=True)
    fps: PositiveFloat = Field(allow_inf_nan=False)
    features: dict[str, LeRobotFeature]
    chunks_size: PositiveInt = 1000
    data_path: str = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path: str | None = None


class _Record(BaseModel):
    episode_index: NonNegativeInt = Field(lt=2**32)
    length: NonNegativeInt | None = None
    tasks: list[str | int | None] | str | None = None


class FileSpan(NamedTuple):
    """An episode's part of a file, in rows of a table or seconds of a video. With no `stop`, it runs to the end."""

    path: str
    start: float = 0
    stop: float | None = None


class EpisodeEntry(NamedTuple):
    """What the metadata says about one episode, including where its rows and each camera's video are."""

    length: int | None
    instruction: str | None
    table: FileSpan | None
    videos: dict[str, FileSpan]
    flags: dict[str, float]  # its other numbers, such as `success`


def video_columns(camera: str) -> list[str]:
    """Returns the columns of a v3 `meta/episodes` that say where an episode's video of `camera` is."""
    return [f"videos/{camera}/{name}" for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")]


def read_info(folder: SourceFolder) -> LeRobotInfo:
    """Reads the meta/info.json of `folder`, and refuses a version other than 2 or 3."""
    info = validate(LeRobotInfo, folder.read_json(INFO), folder.locate(INFO))
    if not re.match(r"v?[23](\.|$)", info.codebase_version):
        raise UserError(f"{folder.url} is LeRobot {info.codebase_version}; convert it to v2.0, v2.1 or v3.0")
    return info


def read_tasks(folder: SourceFolder) -> dict[int, str]:
    """Returns the instruction for each `task_index`. It is empty if `folder` has no table of tasks."""
    tasks: dict[int, str] = {}
    paths = [path for path in ("meta/tasks.parquet", "meta/tasks.jsonl") if path in folder.files]
    if not paths:
        return tasks
    location = folder.locate(paths[0])
    for position, record in enumerate(read_records(folder, paths[0])):
        # pandas saves the text as an index, under a name of its own making.
        text = _first_text([record.get("task"), *record.values()])
        number = _number(record, "task_index", position, location)
        if text is not None and tasks.setdefault(int(number), text) != text:
            raise UserError(f"{location} gives task_index {number:g} two instructions; renumber them")
    return tasks


def read_entries(folder: SourceFolder, info: LeRobotInfo) -> dict[int, EpisodeEntry]:
    """Returns the entry of each episode in `folder`, by number and in ascending order."""
    is_v3 = info.codebase_version.lstrip("v").startswith("3")
    listings = _episode_listings(folder, info, is_v3)
    tables = _data_tables(folder, info)
    # The tables say which episodes they hold. LeRobot v3 itself goes by that, and its pointers are often stale.
    must_scan = is_v3 or not listings
    scanned = _scan(folder, tables) if must_scan else {}
    if listings:
        records = (record for path in listings for record in read_records(folder, path))
    else:
        records = ({"episode_index": number} for number in scanned)
    templates = _PathTemplates(folder, info)
    entries: dict[int, EpisodeEntry] = {}
    for record in records:
        fields = validate(_Record, record, folder.locate("meta/episodes"))
        number = fields.episode_index
        if number in entries:
            raise UserError(f"{folder.locate('meta/episodes')} lists episode {number} twice; renumber one")
        table = scanned.get(number) if must_scan else FileSpan(templates.fill(info.data_path, number))
        instruction = fields.tasks if isinstance(fields.tasks, str) else _first_text(fields.tasks or [])
        videos = dict(templates.videos(number, record, is_v3))
        flags = {
            key: value for key, value in record.items() if isinstance(value, int | float) and not _LAYOUT.search(key)
        }
        entries[number] = EpisodeEntry(fields.length, instruction, table, videos, flags)
    if is_v3:
        unlisted = [f"episode {number}" for number in scanned if number not in entries]
    else:
        used = {entry.table.path for entry in entries.values() if entry.table}
        unlisted = [path for path in tables if path not in used]
    if unlisted:
        log.warning(
            "%s: meta/episodes does not list %s, left out as LeRobot leaves it", folder.url, format_list(unlisted, 3)
        )
    return dict(sorted(entries.items()))


def _episode_listings(folder: SourceFolder, info: LeRobotInfo, is_v3: bool) -> list[str]:
    """Returns the paths of the files that list the episodes."""
    listings = sorted(path for path in folder.files if re.fullmatch(r"meta/episodes(/.*)?\.parquet", path))
    if "meta/episodes.jsonl" in folder.files and not (is_v3 and listings):
        return ["meta/episodes.jsonl"]
    if is_v3 and not listings and any(feature.dtype == "video" for feature in info.features.values()):
        raise UserError(f"{folder.url} has no meta/episodes, which says where in the videos each episode lies")
    return listings


def _data_tables(folder: SourceFolder, info: LeRobotInfo) -> list[str]:
    tables = sorted(path for path in folder.files if path.endswith(".parquet") and not path.startswith("meta/"))
    # Tools leave tables of their own beside the data, such as rewards for each frame.
    data_folder = info.data_path.partition("/")[0]
    return [path for path in tables if path.startswith(f"{data_folder}/")] or tables


def _first_text(values: list[Any]) -> str | None:
    return next((value for value in values if isinstance(value, str)), None)


def _number(record: dict[str, Any], key: str, default: float | None, location: str) -> float:
    value: Any = record.get(key, default)
    try:
        if np.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UserError(f"{location}: {key} should be a number, and is {value!r:.50}")


def _scan(folder: SourceFolder, tables: list[str]) -> dict[int, FileSpan]:
    spans: dict[int, FileSpan] = {}
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(partial(_scan_table, folder), tables):
            for number, span in found:
                if number in spans:
                    places = format_list(dict.fromkeys([spans[number].path, span.path]))
                    raise UserError(f"{folder.url}: the rows of episode {number} are scattered or repeated in {places}")
                spans[number] = span
    return spans


def _scan_table(folder: SourceFolder, path: str) -> list[tuple[int, FileSpan]]:
    try:
        table = read_columns(folder, path, ["episode_index"])
        if not table.num_columns or not len(table):
            return []
        column = numeric_column(table, "episode_index")[:, 0]
    except BrokenEpisode as error:
        log.warning("%s: %s", folder.url, error)  # its episodes are then reported as having no rows
        return []
    starts = np.flatnonzero(np.diff(column, prepend=np.nan) != 0).tolist()
    runs = zip(starts, [*starts[1:], len(column)], strict=True)
    return [(int(column[start]), FileSpan(path, start, stop)) for start, stop in runs if np.isfinite(column[start])]


class _PathTemplates:
    """Fills the path templates of info.json."""

    def __init__(self, folder: SourceFolder, info: LeRobotInfo) -> None:
        self.folder = folder
        self.info = info
        self.in_any_chunk = {_CHUNK.sub("", path): path for path in sorted(folder.files)}

    def videos(self, number: int, record: dict[str, Any], is_v3: bool) -> Iterator[tuple[str, FileSpan]]:
        template = (
            self.info.video_path or "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        )
        location = f"{self.folder.locate('meta/episodes')}, episode {number}"
        for key, feature in self.info.features.items():
            if feature.dtype == "video" and not is_v3:
                yield key, FileSpan(self.fill(template, number, video_key=key))
            elif feature.dtype == "video" and all(record.get(name) is not None for name in video_columns(key)):
                chunk, file, start, stop = (_number(record, name, None, location) for name in video_columns(key))
                path = self.fill(template, number, video_key=key, chunk_index=int(chunk), file_index=int(file))
                yield key, FileSpan(path, start, stop)

    def fill(self, template: str, number: int, **fields: str | int) -> str:
        chunk = number // self.info.chunks_size
        values = {"episode_index": number, "episode_chunk": chunk, "chunk_index": chunk} | fields
        # With `str.format`, a template could reach into Python objects.
        path = _FIELD.sub(lambda field: str(values.get(field[1], field[0])).zfill(int(field[2] or 0)), template)
        path = posixpath.normpath(path.replace("\\", "/"))
        if path.startswith(("/", "../")) or "://" in template:
            raise UserError(f"{self.folder.locate(INFO)} leads outside the dataset, to {path}; correct its paths")
        # Some writers get the chunk wrong, and a file that is named after its episode can be found without it.
        if path not in self.folder.files and "episode_index" in template.rpartition("/")[2]:
            return self.in_any_chunk.get(_CHUNK.sub("", path), path)
        return path
