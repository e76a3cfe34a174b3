"""Asks the readers which datasets they find among the files of a source."""

import logging
import re
from collections.abc import Iterable
from typing import NamedTuple

from wamkit.configs.errors import UserError, format_list
from wamkit.data_prep.sources.base import READERS, SourceReader
from wamkit.data_prep.sources.checks import reader_fault
from wamkit.data_prep.sources.folder import SourceFolder
from wamkit.data_prep.sources.formats import CONVERT, name_format
from wamkit.data_prep.sources.video import is_video

log = logging.getLogger(__name__)

DEMO_READERS = ("lerobot", "hdf5")  # in the order in which they are asked
CLIPS_READER = "clips"
_OTHER_VIDEO = re.compile(r"\.(ogv|gif|mxf|vob|dv|y4m|h26[45]|hevc|mjpe?g|insv|svo2?)$", re.IGNORECASE)


class Claim(NamedTuple):
    """A dataset that a reader found: the reader's name and class, and the files that it takes."""

    reader_name: str
    reader_class: type[SourceReader]
    folder: SourceFolder


def recognize(folder: SourceFolder, chosen_reader: str | None) -> list[Claim]:
    """Returns the datasets in `folder`, as found by `chosen_reader` or, if that is None, by the installed readers.

    Other packages' readers are asked first, and each sees every file. Each of wamkit's own sees what is still left.
    """
    if chosen_reader:
        return _ask_chosen(chosen_reader, folder)
    claims = _ask_outside_readers(folder)
    for name in DEMO_READERS:
        claims += _ask(name, READERS.load(name, "prepare.reader"), _unclaimed(folder, claims))
    if claims:
        _refuse_shared_folders(claims)
        _warn_of_unread_data(_unclaimed(folder, claims))
        return claims
    # Videos beside demos are most often their previews, so clips are looked for only where there are no demos.
    claims = _ask(CLIPS_READER, READERS.load(CLIPS_READER, "prepare.reader"), folder)
    other_videos = [path for path in folder.files if _OTHER_VIDEO.search(path) and not is_video(path)]
    if claims and other_videos:
        log.warning("%s: left out %s; convert video of that kind to MP4", folder.url, format_list(other_videos, 3))
    return claims


def _ask_chosen(name: str, folder: SourceFolder) -> list[Claim]:
    claims = _ask(name, READERS.load(name, "prepare.reader"), folder)
    if not claims:
        files = format_list(sorted(folder.files), 3) or "no files"
        raise UserError(f"prepare.reader={name} finds no dataset in {folder.url}, which holds {files}")
    _refuse_shared_files(claims)
    if unclaimed := format_list(sorted(_unclaimed(folder, claims).files), 3):
        log.warning("%s: left out %s, which prepare.reader=%s does not read", folder.url, unclaimed, name)
    return claims


def _ask_outside_readers(folder: SourceFolder) -> list[Claim]:
    readers: dict[type[SourceReader], str] = {}
    for name in READERS.names():
        if name not in (*DEMO_READERS, CLIPS_READER):
            try:
                readers.setdefault(READERS.load(name, "prepare.reader"), name)
            except UserError as error:
                raise UserError(f"{error}. Every installed reader is asked, unless prepare.reader names one") from None
    claims = [claim for reader_class, name in readers.items() for claim in _ask(name, reader_class, folder)]
    _refuse_shared_files(claims)
    return claims


def _ask(name: str, reader_class: type[SourceReader], folder: SourceFolder) -> list[Claim]:
    found = reader_class.find_datasets(folder)
    datasets = list(found) if isinstance(found, Iterable) else None
    if datasets is None or not all(_is_part_of(folder, dataset) for dataset in datasets):
        raise reader_fault(reader_class, "find_datasets() must return a list made with folder.only() or folder.split()")
    return [Claim(name, reader_class, dataset) for dataset in datasets if dataset.files]


def _is_part_of(folder: SourceFolder, dataset: object) -> bool:
    if not (isinstance(dataset, SourceFolder) and f"{dataset.url}/".startswith(folder.locate(""))):
        return False
    return all(path in folder.files for path in _paths_from(folder, dataset))


def _paths_from(folder: SourceFolder, dataset: SourceFolder) -> list[str]:
    """Returns the paths of the files of `dataset`, relative to the `folder` that it was found in."""
    prefix = dataset.locate("").removeprefix(folder.locate(""))
    return [prefix + path for path in dataset.files]


def _unclaimed(folder: SourceFolder, claims: list[Claim]) -> SourceFolder:
    claimed = {path for claim in claims for path in _paths_from(folder, claim.folder)}
    return folder.only(lambda path: path not in claimed)


def _refuse_shared_files(claims: list[Claim]) -> None:
    owners: dict[str, Claim] = {}
    for claim in claims:
        for url in map(claim.folder.locate, claim.folder.files):
            owner = owners.setdefault(url, claim)
            if owner is not claim:
                raise _conflict(owner, claim, f"claim {url}")
    _refuse_shared_folders(claims)


def _refuse_shared_folders(claims: list[Claim]) -> None:
    """A source is named after its folder, so one folder cannot be two sources."""
    owners: dict[str, Claim] = {}
    for claim in claims:
        owner = owners.setdefault(claim.folder.url, claim)
        if owner is not claim:
            raise _conflict(owner, claim, f"find a dataset in {claim.folder.url}")


def _conflict(first: Claim, second: Claim, what: str) -> UserError:
    if first.reader_class is second.reader_class:
        return reader_fault(first.reader_class, f"two results of find_datasets() {what}")
    return UserError(
        f"the readers {first.reader_name} and {second.reader_name} both {what}; choose one with prepare.reader"
    )


def _warn_of_unread_data(unclaimed: SourceFolder) -> None:
    if description := name_format(unclaimed.files):
        log.warning("%s: left out %s; to use such data, %s", unclaimed.url, description, CONVERT)
    if videos := list(filter(is_video, unclaimed.files)):
        listing = format_list(videos, 3)
        log.warning("%s: left out %s; name a folder of clips as a source of its own", unclaimed.url, listing)
