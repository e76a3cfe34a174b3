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
from wamkit.data_prep.sources.table import numbers, read_columns, read_records

log = logging.getLogger(__name__)

INFO = "meta/info.json"
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_FIELD = re.compile(r"\{(\w+)(?::0?(\d?)d)?\}")
_CHUNK = re.compile(r"chunk-\d+")


class Feature(BaseModel):
    dtype: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
    shape: list[int | None] | int | None = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def channels(self) -> int | None:
        return count_channels(self.shape) if isinstance(self.shape, list) else None

    @property
    def is_picture(self) -> bool:
        return self.dtype in ("video", "image") or (self.dtype == "uint8" and self.channels is not None)

    def is_colour(self, name: str) -> bool:
        details = (self.video_info or {}) | (self.info or {})
        declared = any(str(details.get(key)).lower() in ("true", "1") for key in ("video.is_depth_map", "is_depth_map"))
        return self.is_picture and not declared and not is_depth(name, self.channels)


class Info(BaseModel):
    codebase_version: str = Field(coerce_numbers_to_str=True)
    fps: PositiveFloat = Field(allow_inf_nan=False)
    features: dict[str, Feature]
    chunks_size: PositiveInt = 1000
    data_path: str = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path: str | None = None


class _Record(BaseModel):
    episode_index: NonNegativeInt = Field(lt=2**32)
    length: NonNegativeInt | None = None
    tasks: list[str | int | None] | str | None = None


class VideoSpan(NamedTuple):
    """An episode's stretch of a file: rows of a table, or seconds of a video. No `stop` means to the end."""

    path: str
    start: float = 0
    stop: float | None = None


class EpisodeEntry(NamedTuple):
    length: int | None
    instruction: str | None
    table: VideoSpan | None
    videos: dict[str, VideoSpan]


def video_columns(camera: str) -> list[str]:
    """The columns of a v3 `meta/episodes` that say where an episode's video is."""
    return [f"videos/{camera}/{name}" for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")]


def read_info(folder: SourceFolder) -> Info:
    info = validate(Info, folder.read_json(INFO), folder.locate(INFO))
    if not re.match(r"v?[23](\.|$)", info.codebase_version):
        raise UserError(f"{folder.url} is LeRobot {info.codebase_version}; convert it to v2.0, v2.1 or v3.0")
    return info


def read_tasks(folder: SourceFolder) -> dict[int, str]:
    """The instruction for each `task_index`; empty if there is no table of them."""
    tasks: dict[int, str] = {}
    for path in [path for path in ("meta/tasks.parquet", "meta/tasks.jsonl") if path in folder.files][:1]:
        for position, record in enumerate(read_records(folder, path)):
            # pandas saves the text as an index, under a name of its own making.
            text = next((value for value in (record.get("task"), *record.values()) if isinstance(value, str)), None)
            number = _number(record, "task_index", position, folder.locate(path))
            if text is not None and tasks.setdefault(int(number), text) != text:
                raise UserError(f"{folder.locate(path)} gives task_index {number:g} two instructions; renumber them")
    return tasks


def read_entries(folder: SourceFolder, info: Info) -> dict[int, EpisodeEntry]:
    shared = info.codebase_version.lstrip("v").startswith("3")
    listings = sorted(path for path in folder.files if re.fullmatch(r"meta/episodes(/.*)?\.parquet", path))
    if "meta/episodes.jsonl" in folder.files and not (shared and listings):
        listings = ["meta/episodes.jsonl"]
    tables = sorted(path for path in folder.files if path.endswith(".parquet") and not path.startswith("meta/"))
    # Tools leave tables of their own beside the data, such as rewards for each frame.
    tables = [path for path in tables if path.startswith(info.data_path.partition("/")[0] + "/")] or tables
    if shared and not listings and any(feature.dtype == "video" for feature in info.features.values()):
        raise UserError(f"{folder.url} has no meta/episodes, which says where in the videos each episode lies")
    # The tables say which episodes they hold. LeRobot v3 itself goes by that, and its pointers are often stale.
    scanned = _scan(folder, tables) if shared or not listings else {}
    records = (record for path in listings for record in read_records(folder, path))
    paths = _Paths(folder, info)
    entries: dict[int, EpisodeEntry] = {}
    for record in records if listings else ({"episode_index": number} for number in scanned):
        fields = validate(_Record, record, folder.locate("meta/episodes"))
        number = fields.episode_index
        if number in entries:
            raise UserError(f"{folder.locate('meta/episodes')} lists episode {number} twice; renumber one")
        table = scanned.get(number) if shared or not listings else VideoSpan(paths.fill(info.data_path, number))
        texts = [fields.tasks] if isinstance(fields.tasks, str) else fields.tasks or []
        instruction = next((text for text in texts if isinstance(text, str)), None)
        entries[number] = EpisodeEntry(fields.length, instruction, table, dict(paths.videos(number, record, shared)))
    used = {entry.table.path for entry in entries.values() if entry.table}
    unlisted = [f"episode {number}" for number in scanned if number not in entries]
    if unlisted := unlisted if shared else [path for path in tables if path not in used]:
        log.warning(
            "%s: meta/episodes does not list %s, left out as LeRobot leaves it", folder.url, format_list(unlisted, 3)
        )
    return dict(sorted(entries.items()))


def _number(record: dict[str, Any], key: str, default: float | None, origin: str) -> float:
    value: Any = record.get(key, default)
    try:
        if np.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UserError(f"{origin}: {key} should be a number, and is {value!r:.50}")


def _scan(folder: SourceFolder, tables: list[str]) -> dict[int, VideoSpan]:
    spans: dict[int, VideoSpan] = {}
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(partial(_scan_table, folder), tables):
            for number, span in found:
                if number in spans:
                    places = format_list(dict.fromkeys([spans[number].path, span.path]))
                    raise UserError(f"{folder.url}: the rows of episode {number} are scattered or repeated in {places}")
                spans[number] = span
    return spans


def _scan_table(folder: SourceFolder, path: str) -> list[tuple[int, VideoSpan]]:
    try:
        table = read_columns(folder, path, ["episode_index"])
        if not table.num_columns or not len(table):
            return []
        column = numbers(table, "episode_index")[:, 0]
    except BrokenEpisode as error:
        log.warning("%s: %s", folder.url, error)  # its episodes are then reported as having no rows
        return []
    starts = np.flatnonzero(np.diff(column, prepend=np.nan) != 0).tolist()
    runs = zip(starts, [*starts[1:], len(column)], strict=True)
    return [(int(column[start]), VideoSpan(path, start, stop)) for start, stop in runs if np.isfinite(column[start])]


class _Paths:
    """Fills the path templates of info.json."""

    def __init__(self, folder: SourceFolder, info: Info) -> None:
        self.folder, self.info = folder, info
        self.in_any_chunk = {_CHUNK.sub("", path): path for path in sorted(folder.files)}

    def videos(self, number: int, record: dict[str, Any], shared: bool) -> Iterator[tuple[str, VideoSpan]]:
        template = (
            self.info.video_path or "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        )
        origin = f"{self.folder.locate('meta/episodes')}, episode {number}"
        for key, feature in self.info.features.items():
            if feature.dtype == "video" and not shared:
                yield key, VideoSpan(self.fill(template, number, video_key=key))
            elif feature.dtype == "video" and all(record.get(name) is not None for name in video_columns(key)):
                chunk, file, start, stop = (_number(record, name, None, origin) for name in video_columns(key))
                path = self.fill(template, number, video_key=key, chunk_index=int(chunk), file_index=int(file))
                yield key, VideoSpan(path, start, stop)

    def fill(self, template: str, number: int, **given: str | int) -> str:
        chunk = number // self.info.chunks_size
        values = {"episode_index": number, "episode_chunk": chunk, "chunk_index": chunk} | given
        # Not `str.format`, with which a template could reach into Python objects.
        path = _FIELD.sub(lambda field: str(values.get(field[1], field[0])).zfill(int(field[2] or 0)), template)
        path = posixpath.normpath(path.replace("\\", "/"))
        if path.startswith(("/", "../")) or "://" in template:
            raise UserError(f"{self.folder.locate(INFO)} leads outside the dataset, to {path}; correct its paths")
        # Some writers get the chunk wrong, and a file that is named after its episode can be found without it.
        if path not in self.folder.files and "episode_index" in template.rpartition("/")[2]:
            return self.in_any_chunk.get(_CHUNK.sub("", path), path)
        return path
