"""Reads a folder of plain videos, as action-free episodes at the robot's frame rate."""

import csv
import io
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, override

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import SourceSettings
from wamkit.data_prep.sources.base import SourceReader, same_rate
from wamkit.data_prep.sources.episodes import BrokenEpisode, EpisodeRows, FrameRequest, Frames, SourceEpisode
from wamkit.data_prep.sources.folder import SourceFolder, natural_key
from wamkit.data_prep.sources.video import is_video, open_video

CAMERA = "video"
_COLUMNS = {"file_name", "text"}


def _is_metadata(path: str) -> bool:
    return posixpath.basename(path).lower() in ("metadata.csv", "metadata.jsonl")


class _Clip(NamedTuple):
    path: str
    seconds: float = 0
    rate: float = 0
    problem: str | None = None


class ClipsReader(SourceReader):
    """Reads plain videos. Each is one episode, resampled to the frame rate of the shards."""

    format = "videos"
    cameras = (CAMERA,)
    action_dim = 0
    state_dim = 0

    @classmethod
    @override
    def find_datasets(cls, folder: SourceFolder) -> list[SourceFolder]:
        return [folder] if any(map(is_video, folder.files)) else []

    @classmethod
    @override
    def files_to_read(cls, dataset: SourceFolder) -> SourceFolder:
        # A note that is added to the folder later must not count as a change of the source.
        captions = {name for path in filter(is_video, dataset.files) for name in _caption_names(path)}
        return dataset.only(lambda path: is_video(path) or _is_metadata(path) or _loose_path(path) in captions)

    def __init__(self, folder: SourceFolder, settings: SourceSettings) -> None:
        super().__init__(folder, settings)
        texts = _read_instructions(folder)
        paths = sorted({*filter(is_video, folder.files), *texts}, key=natural_key)
        with ThreadPoolExecutor(8) as pool:
            self.clips = list(pool.map(self._probe, paths))
        self.texts = [texts.get(path) or settings.instruction or "" for path in paths]
        self.instructions = list(dict.fromkeys(self.texts))
        self.without_instruction = sum(not texts.get(path) for path in paths)
        rates = [clip.rate for clip in self.clips if not clip.problem]
        self.fps = round(rates[0], 3) if rates and same_rate(min(rates), max(rates)) else None

    @override
    def choose_cameras(self) -> list[str]:
        return [CAMERA]

    def _probe(self, path: str) -> _Clip:
        if path not in self.folder.files:
            return _Clip(path, problem="the metadata lists it, but the folder holds no such video")
        try:
            with open_video(self.folder, path) as video:
                return _Clip(path, video.duration(), video.rate)
        except BrokenEpisode as error:
            return _Clip(path, problem=str(error))

    @override
    def episodes(self, cameras: Sequence[str], fps: float) -> list[SourceEpisode]:
        return [
            SourceEpisode(number, clip.path, max(1, round(clip.seconds * fps)), (clip.path,), clip.problem)
            for number, clip in enumerate(self.clips)
        ]

    @override
    def rows(self, episode: SourceEpisode) -> EpisodeRows:
        return EpisodeRows(self.texts[episode.number], [self.texts[episode.number]] * episode.length)

    @override
    def video_hash(self, camera: str, episode: SourceEpisode) -> str:
        return self.folder.hash(episode.name)

    @override
    def frames(self, camera: str, request: FrameRequest) -> Frames:
        with open_video(self.folder, request.episode.name, request.threads) as video:
            for _, frame in video.nearest([number / request.fps for number in request.wanted]):
                yield video.pixels(frame)


def _read_instructions(folder: SourceFolder) -> dict[str, str]:
    """Returns the instructions by path, for each clip that has one or that the metadata lists."""
    # macOS stores accents apart from their letters, and people type `.mp4` for `.MP4`.
    by_loose_path = {_loose_path(path): path for path in sorted(folder.files)}
    texts: dict[str, str] = {}
    for table in sorted(filter(_is_metadata, folder.files)):
        for name, text in _read_metadata(folder, table):
            path = posixpath.normpath(posixpath.join(posixpath.dirname(table), name.replace("\\", "/")))
            if path.startswith(("/", "../")):
                raise UserError(f"{folder.locate(table)} leads outside its folder, to {name}; use paths inside it")
            if path not in folder.files:
                path = by_loose_path.get(_loose_path(path), path)
            if texts.setdefault(path, text) != text:
                raise UserError(f"{folder.locate(table)} gives {name} a second instruction; keep one")
    for path in filter(is_video, folder.files):
        caption = next((by_loose_path[name] for name in _caption_names(path) if name in by_loose_path), None)
        if caption and not texts.get(path):
            texts[path] = " ".join(folder.read_text(caption).split())
    return texts


def _caption_names(path: str) -> list[str]:
    return [_loose_path(f"{stem}.txt") for stem in (path.rpartition(".")[0], path)]


def _loose_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).lower()


def _read_metadata(folder: SourceFolder, path: str) -> Iterator[tuple[str, str]]:
    records = folder.read_json_lines(path) if path.lower().endswith(".jsonl") else _read_csv(folder, path)
    for found in records:
        record = {_column_name(key): value for key, value in found.items()}
        name = record.get("file_name")
        text = record.get("text") or ""
        has_name = isinstance(name, str) and name.strip()
        has_misnamed_text = "text" not in record and len(record) > 1
        if not has_name or not isinstance(text, str) or has_misnamed_text:
            raise UserError(f"{folder.locate(path)} needs a file_name and a text in each row, not {found!r:.200}")
        yield str(name).strip(), " ".join(text.split())


def _column_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def _read_csv(folder: SourceFolder, path: str) -> Iterator[dict[str, Any]]:
    """Yields the rows of a CSV file. Its header is the first row that has both columns, with any separator."""
    text = folder.read_text(path)
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
        header = None
        try:
            for row in rows:
                if header is None:
                    names = list(map(_column_name, row))
                    header = names if set(names) >= _COLUMNS else None
                elif any(cell.strip() for cell in row[len(header) :]):
                    raise csv.Error(f"more cells than the header; put quotes around a text that holds `{separator}`")
                elif any(cell.strip() for cell in row):
                    yield {"text": ""} | dict(zip(header, row, strict=False))
        except csv.Error as error:
            if header:
                raise UserError(f"{folder.locate(path)}, line {rows.line_num}: {error}") from None
        if header:
            return
    raise UserError(f"{folder.locate(path)} needs a header with the columns {format_list(sorted(_COLUMNS))}")
