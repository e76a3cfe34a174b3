"""From what the user names to datasets: their formats, their names and their settings."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.configs.prepare import NONE, PrepareSettings, SourceSettings
from wamkit.configs.system import hub, storage
from wamkit.data_prep.sources.base import BrokenEpisode, SourceReader
from wamkit.data_prep.sources.clips import ClipsReader, clip_files
from wamkit.data_prep.sources.folder import Folder, last_names, list_folder, natural
from wamkit.data_prep.sources.formats import CONVERT, explain_no_source, find_actions, name_format
from wamkit.data_prep.sources.hdf5 import Hdf5Reader, is_hdf5
from wamkit.data_prep.sources.lerobot import LeRobotReader
from wamkit.data_prep.sources.lerobot_meta import INFO
from wamkit.data_prep.sources.video import is_video

log = logging.getLogger(__name__)

SAMPLE = Path(__file__).parents[1] / "sample"
MOST_FILES = 100  # that are listed as left out
_HUB = re.compile(r"hf://datasets/([^/]+/[^/]+)/?(.*)")
_LEROBOT_FILE = re.compile(r"meta/(info|tasks|episodes)[./].*|(?!meta/).*(\.parquet|/.*\.(png|jpe?g))")
_OTHER_VIDEO = re.compile(r"\.(ogv|gif|mxf|vob|dv|y4m|h26[45]|hevc|mjpe?g|insv|svo2?)$", re.IGNORECASE)


@dataclass(frozen=True)
class FoundSource:
    name: str
    url: str  # as the user would write it, in full
    kind: type[SourceReader]
    folder: Folder
    unread: Folder | None = None  # the other files in a folder of clips
    settings: SourceSettings = SourceSettings()  # noqa: RUF009 (frozen)

    def left_out(self, reader: SourceReader, cameras: Sequence[str]) -> dict[str, list[str]]:
        """What it holds besides those `cameras`, its action and its state."""
        found = {
            "cameras": [name for name in (*reader.cameras, *reader.depth_cameras) if name not in cameras],
            "columns": [name for name in reader.columns if name not in (*reader.action, *reader.state)],
            "files": sorted(self.unread.files)[:MOST_FILES] if self.unread else [],
        }
        return {what: names for what, names in found.items() if names}

    def open(self) -> SourceReader:
        if self.unread and self.settings.action != (NONE,) and (tables := find_actions(self.unread)):
            raise UserError(
                f"{self.url} has videos and {tables}. These may hold actions, and wamkit does not read them; "
                f"{CONVERT}, or use the videos alone with prepare.sources={{{self.name}: {{action: {NONE}}}}}"
            )
        try:
            return self.kind(self.folder, self.settings)
        except BrokenEpisode as error:
            raise UserError(f"{self.url}: {error}") from None


def fetch_source(url: str, offline: bool = False) -> None:
    """Fills the Hub cache with a Hub dataset; with `offline`, only checks that it is there."""
    _resolve(url, offline)


def _resolve_without_download(url: str) -> str:
    """A Hub dataset that is not in the cache is read where it is."""
    try:
        return _resolve(url, offline=True)
    except UserError:
        return url


def _resolve(url: str, offline: bool = False) -> str:
    if match := _HUB.fullmatch(url.rstrip("/")):
        patterns = [match[2], f"{match[2]}/*"] if match[2] else None
        return str(hub.download(match[1], "dataset", patterns, offline) / match[2])
    return str(SAMPLE) if url == "sample" else url


def find_sources(
    urls: Sequence[str], settings: PrepareSettings, known: Sequence[str] = (), download: bool = True
) -> list[FoundSource]:
    """`known` are the names of other sources, which `settings.sources` may also mention."""
    datasets: list[FoundSource] = []
    problems = []
    for url in urls:
        try:
            datasets += _find(url, _resolve(url) if download else _resolve_without_download(url))
        except UserError as error:
            problems.append(str(error))
    if problems or not datasets:
        raise UserError("\n".join(problems) or "name at least one source, such as `sample`")
    if twice := _repeated([dataset.url for dataset in datasets]):
        raise UserError(f"{format_list(twice)} is given twice")
    clashes = _repeated([dataset.name for dataset in datasets])
    datasets = [
        replace(d, name="/".join([*last_names(d.url, 2)[:-1], d.name])) if d.name in clashes else d for d in datasets
    ]
    for key in settings.sources:
        if not any(covers(key, d) for d in datasets) and not any(_is_under(name, key) for name in known):
            raise UserError(f"prepare.sources names no source {key}; {suggest(key, [d.name for d in datasets])}")
    datasets = [_configure(dataset, settings) for dataset in datasets]
    if clashes := _repeated([dataset.name for dataset in datasets]):
        raise UserError(
            f"several sources are named {format_list(clashes)}; set prepare.sources={{URL: {{name: NAME}}}}"
        )
    return datasets


def _repeated(words: Sequence[str]) -> list[str]:
    return [word for word, count in Counter(words).items() if count > 1]


def _is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def covers(key: str, dataset: FoundSource) -> bool:
    return _is_under(dataset.name, key) or _is_under(dataset.url, storage.absolute(key))


def _configure(dataset: FoundSource, settings: PrepareSettings) -> FoundSource:
    values = settings.model_dump(include=set(SourceSettings.model_fields))
    for key in sorted(settings.sources, key=len):
        if covers(key, dataset):
            values |= settings.sources[key].model_dump(exclude_unset=True)
    return replace(dataset, name=values["name"] or dataset.name, settings=SourceSettings(**values))


def _find(given: str, resolved: str) -> Iterator[FoundSource]:
    folder = list_folder(resolved)
    url = given.rstrip("/") if resolved != given else storage.absolute(given)
    url = posixpath.normpath(url) if storage.is_local(url) else url
    name = "".join(last_names(url, 1)).partition("@")[0] or "dataset"
    if folder.url != storage.absolute(resolved):
        name = name.rpartition(".")[0] or name
    found = dict(_datasets_in(folder))
    for below in sorted(found, key=natural):
        # Of several, each goes by its path in the folder; LeRobot sets keep their name wherever they are found from.
        yield FoundSource(below or name, storage.join(url, below) if below else url, *found[below])
    if not found:
        raise UserError(f"{given} holds no LeRobot dataset, HDF5 demos or videos{explain_no_source(folder)}")


def _datasets_in(folder: Folder) -> Iterator[tuple[str, tuple[type[SourceReader], Folder, Folder | None]]]:
    roots = {path.removesuffix(INFO).rstrip("/") for path in folder.files if f"/{path}".endswith(f"/{INFO}")}
    lerobot, rest = _split(folder, roots)
    for root, part in lerobot.items():
        yield root, (LeRobotReader, part.only(lambda path: is_video(path) or _LEROBOT_FILE.fullmatch(path)), None)
    # RoboTwin keeps `data` beside `instructions`.
    hdf5, rest = _split(rest, {re.sub(r"(^|/)data$", "", posixpath.dirname(p)) for p in rest.files if is_hdf5(p)})
    for root, part in hdf5.items():
        yield root, (Hdf5Reader, part.only(lambda path: is_hdf5(path) or path.startswith("instructions/")), None)
    videos = list(filter(is_video, rest.files))
    if (lerobot or hdf5) and (unread := name_format(rest.files)):
        log.warning("%s: left out %s; to use such data, %s", folder.url, unread, CONVERT)
    if videos and (lerobot or hdf5):
        log.warning(
            "%s: left out %s; name a folder of clips as a source of its own", folder.url, format_list(videos, 3)
        )
    elif videos:
        if others := [path for path in rest.files if _OTHER_VIDEO.search(path) and not is_video(path)]:
            log.warning("%s: left out %s; convert video of that kind to MP4", folder.url, format_list(others, 3))
        clips = clip_files(rest)
        yield "", (ClipsReader, clips, rest.only(lambda path: path not in clips.files))


def _split(folder: Folder, roots: set[str]) -> tuple[dict[str, Folder], Folder]:
    """Each file goes to the nearest of the `roots` above it, or to the rest."""
    parts: dict[str, Folder] = {root: Folder(folder.locate(root).rstrip("/"), {}) for root in roots}
    rest = Folder(folder.url, {})
    for path, file in folder.files.items():
        root = posixpath.dirname(path)
        while root and root not in roots:
            root = posixpath.dirname(root)
        if root in roots:
            parts[root].files[path.removeprefix(f"{root}/")] = file
        else:
            rest.files[path] = file
    return parts, rest
