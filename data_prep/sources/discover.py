"""Turns the URLs that a user gives into datasets, each with its reader, name and settings."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.configs.prepare import NONE, PrepareSettings, SourceSettings
from wamkit.configs.system import hub, storage
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.checks import is_built_in
from wamkit.data_prep.sources.clips import ClipsReader
from wamkit.data_prep.sources.defaults import complete_reader
from wamkit.data_prep.sources.episodes import BrokenEpisode
from wamkit.data_prep.sources.folder import SourceFolder, last_names, list_folder, natural_key
from wamkit.data_prep.sources.formats import CONVERT, explain_no_source, find_actions
from wamkit.data_prep.sources.recognize import Claim, recognize
from wamkit.data_prep.sources.thinning import ThinnedReader

SAMPLE = Path(__file__).parents[1] / "sample"
MAX_LISTED_FILES = 100  # of those that are left out
_HUB = re.compile(r"hf://datasets/([^/]+/[^/]+)/?(.*)")


@dataclass(frozen=True)
class FoundSource:
    """A dataset that has been found but not yet opened."""

    name: str
    url: str  # as the user would write it, in full
    reader_class: type[SourceReader]
    folder: SourceFolder
    unread: SourceFolder | None = None  # the other files in a folder of clips
    settings: SourceSettings = SourceSettings()  # noqa: RUF009 (frozen)

    def left_out(self, reader: SourceReader, cameras: Sequence[str]) -> dict[str, list[str]]:
        """Returns the cameras, columns and files that are not used when `reader` reads `cameras`."""
        unused = {
            "cameras": [name for name in (*reader.cameras, *reader.depth_cameras) if name not in cameras],
            "columns": [name for name in reader.columns if name not in (*reader.action, *reader.state)],
            "files": sorted(self.unread.files)[:MAX_LISTED_FILES] if self.unread else [],
        }
        return {what: names for what, names in unused.items() if names}

    def open(self) -> SourceReader:
        """Returns the dataset's reader. Only the first call reads the metadata."""
        return self._reader

    @cached_property
    def _reader(self) -> SourceReader:
        self._refuse_unread_actions()
        try:
            reader = self.reader_class(self.folder, self.settings)
            if not is_built_in(self.reader_class):
                complete_reader(reader)
        except BrokenEpisode as error:
            raise UserError(f"{self.url}: {error}") from None
        # Plain videos are resampled to the rate of the shards instead.
        return ThinnedReader(reader) if self.settings.thin > 1 and not isinstance(reader, ClipsReader) else reader

    def _refuse_unread_actions(self) -> None:
        if not self.unread or self.settings.action == (NONE,):
            return
        if tables := find_actions(self.unread):
            raise UserError(
                f"{self.url} has videos and {tables}. These may hold actions, and wamkit does not read them; "
                f"{CONVERT}, or use the videos alone with prepare.sources={{{self.name}: {{action: {NONE}}}}}"
            )


def fetch_source(url: str, offline: bool = False) -> None:
    """Downloads `url` into the Hub cache if it is a Hub dataset. With `offline`, only checks that it is there."""
    _resolve(url, offline)


def find_sources(
    urls: Sequence[str], settings: PrepareSettings, known: Sequence[str] = (), download: bool = True
) -> list[FoundSource]:
    """Returns the datasets at `urls`, each with a name of its own and its settings.

    Args:
        urls: Folders, files, Hub datasets or `sample`. One may hold several datasets.
        settings: The settings for all sources and for single ones.
        known: The names of stored sources, which `settings.sources` may also mention.
        download: Whether to download a Hub dataset that is not in the cache, rather than read it remotely.

    Raises:
        UserError: A URL holds no dataset, two datasets have one name, or the settings name an unknown source.
    """
    datasets: list[FoundSource] = []
    problems = []
    for url in urls:
        try:
            location = _resolve(url) if download else _resolve_without_download(url)
            datasets += _find(url, location, settings)
        except UserError as error:
            problems.append(str(error))
    if problems or not datasets:
        raise UserError("\n".join(problems) or "name at least one source, such as `sample`")
    if twice := _repeated([dataset.url for dataset in datasets]):
        raise UserError(f"{format_list(twice)} is given twice")
    clashes = _repeated([dataset.name for dataset in datasets])
    datasets = [_with_parent_name(dataset) if dataset.name in clashes else dataset for dataset in datasets]
    _check_source_keys(settings, datasets, known)
    datasets = [_configure(dataset, settings) for dataset in datasets]
    if clashes := _repeated([dataset.name for dataset in datasets]):
        raise UserError(
            f"several sources are named {format_list(clashes)}; set prepare.sources={{URL: {{name: NAME}}}}"
        )
    return datasets


def covers(key: str, name: str, url: str) -> bool:
    """Returns whether a `key` of `prepare.sources` applies to the dataset with that `name` and `url`."""
    return is_under(name, key) or is_under(url, storage.absolute(key))


def _resolve_without_download(url: str) -> str:
    try:
        return _resolve(url, offline=True)
    except UserError:
        return url


def _resolve(url: str, offline: bool = False) -> str:
    """Returns where the files of `url` are read from."""
    if match := _HUB.fullmatch(url.rstrip("/")):
        repository, path = match.groups()
        patterns = [path, f"{path}/*"] if path else None
        return str(hub.download(repository, "dataset", patterns, offline) / path)
    return str(SAMPLE) if url == "sample" else url


def _repeated(words: Sequence[str]) -> list[str]:
    return [word for word, count in Counter(words).items() if count > 1]


def is_under(path: str, folder: str) -> bool:
    """Returns whether `path` is `folder`, or lies below it."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _with_parent_name(dataset: FoundSource) -> FoundSource:
    parent = last_names(dataset.url, 2)[:-1]
    return replace(dataset, name="/".join([*parent, dataset.name]))


def _check_source_keys(settings: PrepareSettings, datasets: Sequence[FoundSource], known: Sequence[str]) -> None:
    for key in settings.sources:
        is_found = any(covers(key, dataset.name, dataset.url) for dataset in datasets)
        if not is_found and not any(is_under(name, key) for name in known):
            hint = suggest(key, [dataset.name for dataset in datasets])
            raise UserError(f"prepare.sources names no source {key}; {hint} (or give that source too, or remove it)")


def _settings_for(name: str, url: str, settings: PrepareSettings) -> SourceSettings:
    values = settings.model_dump(include=set(SourceSettings.model_fields))
    for key in sorted(settings.sources, key=len):
        if covers(key, name, url):
            values |= settings.sources[key].model_dump(exclude_unset=True)
    return SourceSettings(**values)


def _configure(dataset: FoundSource, settings: PrepareSettings) -> FoundSource:
    source_settings = _settings_for(dataset.name, dataset.url, settings)
    # The reader was chosen before the dataset had its final name.
    if source_settings.reader != dataset.settings.reader:
        raise UserError(
            f"choose the reader of {dataset.name} by URL: prepare.sources={{{dataset.url}: {{reader: ...}}}}"
        )
    if source_settings.copies > 1 and not source_settings.augment:
        raise UserError(
            f"prepare.copies={source_settings.copies} would store identical windows of {dataset.name}; "
            "set prepare.augment=true for it, or copies=1"
        )
    return replace(dataset, name=source_settings.name or dataset.name, settings=source_settings)


def _find(typed_url: str, location: str, settings: PrepareSettings) -> list[FoundSource]:
    """Returns the datasets in what the user typed as `typed_url`, whose files are at `location`."""
    folder = list_folder(location)
    url = typed_url.rstrip("/") if location != typed_url else storage.absolute(typed_url)
    if storage.is_local(url):
        url = posixpath.normpath(url)
    name = "".join(last_names(url, 1)).partition("@")[0] or "dataset"
    is_one_file = folder.url != storage.absolute(location)
    if is_one_file:
        name = name.rpartition(".")[0] or name

    def name_and_url(part: SourceFolder) -> tuple[str, str]:
        # A dataset further down goes by its path, so a LeRobot set has one name wherever it is found from.
        path = part.url.removeprefix(folder.url).strip("/")
        return (path, storage.join(url, path)) if path else (name, url)

    found = []
    parts = folder.split(_reader_roots(url, settings))
    for part in parts:
        chosen_reader = _settings_for(*name_and_url(part), settings).reader
        if part.files:
            found += [_found(*name_and_url(c.folder), c, chosen_reader) for c in recognize(part, chosen_reader)]
    if not found:
        raise UserError(f"{typed_url} holds no LeRobot dataset, HDF5 demos or videos{explain_no_source(folder)}")
    return sorted(found, key=lambda dataset: natural_key(dataset.url.removeprefix(url).lstrip("/")))


def _reader_roots(url: str, settings: PrepareSettings) -> set[str]:
    """Returns the paths below `url` that may have a reader of their own, and "" for `url` itself."""
    roots = {""}
    for key, source_settings in settings.sources.items():
        if "reader" in source_settings.model_fields_set:
            roots.add(key.rstrip("/"))
            roots.add(storage.absolute(key).removeprefix(f"{url}/"))
    return roots


def _found(name: str, url: str, claim: Claim, chosen_reader: str | None) -> FoundSource:
    folder = claim.reader_class.files_to_read(claim.folder)
    unread = None
    if issubclass(claim.reader_class, ClipsReader):
        unread = claim.folder.only(lambda path: path not in folder.files)
    return FoundSource(name, url, claim.reader_class, folder, unread, SourceSettings(reader=chosen_reader))
