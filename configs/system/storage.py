"""Reads and writes files at URLs, including the manifests that mark a stored thing as complete.

Only a store's own "not found" means that something is absent. Every other failure is retried or raised: see retry.py.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from stat import S_ISDIR
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from wamkit.configs.errors import CorruptFile, StorageError, StoreUnavailable, UserError
from wamkit.configs.system.listing import call, call_unless_absent, exists, find, info, is_link
from wamkit.configs.system.listing import is_file as is_file
from wamkit.configs.system.listing import list_names as list_names
from wamkit.configs.system.listing import size as size
from wamkit.configs.system.retry import storage_errors, with_retries
from wamkit.configs.system.urls import absolute, is_local, join, locate
from wamkit.configs.system.urls import resolved as resolved


def remove(url: str) -> None:
    """Removes a file or a whole folder, if it is there. A symbolic link is removed without its target."""
    if is_link(url) or (info(url) or {}).get("type", "directory") != "directory":
        call_unless_absent("remove", url, lambda fs, path: fs.rm_file(path))
    elif is_local(url):
        # `rmtree` stops at a file that another process has just removed.
        while exists(url):
            call_unless_absent("remove", url, lambda _, path: shutil.rmtree(path))
    else:
        # Files go one by one, since `rm` would read brackets and stars in the path as a pattern.
        for name in find(url):
            call_unless_absent("remove", f"{url}/{name}", lambda fs, path: fs.rm_file(path))


def make_folder(folder: Path) -> None:
    """Makes a local folder with its parents, unless it is there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        # From Python 3.14, `mkdir` also says this when it fails to look at a folder, which would hide an outage.
        if not S_ISDIR(Path(error.filename).stat().st_mode):
            raise
        folder.mkdir(parents=True, exist_ok=True)


def move_folder(url: str, target: str) -> None:
    """Gives a folder a new name in the same store. An object store copies every file before it removes any."""
    if is_local(url):
        call("move", url, lambda _, path: Path(path).rename(absolute(target)))
        return
    for name in find(url):
        call("copy", join(url, name), partial(_copy, target=join(target, name)))
    remove(url)


def _copy(fs: AbstractFileSystem, path: str, target: str) -> None:
    fs.cp_file(path, locate(target)[1])


def read_if_there(url: str) -> bytes | None:
    """Returns the content of the file at `url`, or None if it is absent."""
    return call_unless_absent("read", url, lambda fs, path: bytes(fs.cat_file(path)))


def read_bytes(url: str) -> bytes:
    """Returns the content of the file at `url`. Raises a UserError if it is absent."""
    if (data := read_if_there(url)) is None:
        raise UserError(f"{url} does not exist")
    return data


class RemoteFile(AbstractBufferedFile):
    """A remote file of a known size, open for reading. Each request is retried by itself."""

    def __init__(self, url: str, size: int, **caching: Any) -> None:
        self._url = url
        super().__init__(*locate(url), size=size, **caching)

    def _fetch_range(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        return read_range(self._url, start, end) if start < end else b""


def read_range(url: str, start: int, end: int) -> bytes:
    """Returns the bytes of the file at `url` from `start` up to, but not including, `end`."""
    return bytes(call("read", url, lambda fs, path: fs.cat_file(path, start=start, end=end)))


def write_bytes(url: str, data: bytes) -> None:
    """Writes `data` to `url`, where the file appears whole or not at all."""
    write_with(url, lambda path: path.write_bytes(data))


def write_with(url: str, fill: Callable[[Path], object]) -> None:
    """Has `fill` write a local file, which then appears whole at `url`. A transient failure calls `fill` again."""

    def attempt() -> None:
        with _draft(url) as draft:
            fill(draft)

    with_retries("write", url, attempt)


@contextmanager
def writing(url: str) -> Iterator[Path]:
    """Yields a local path to write, whose file then appears whole at `url`. Unlike `write_with`, it runs once."""
    with storage_errors("write", url), _draft(url) as draft:
        yield draft


@contextmanager
def _draft(url: str) -> Iterator[Path]:
    if not is_local(url):
        # A full disk here is not the bucket's fault, so the message must name the folder.
        with (
            storage_errors(f"write {url} by way of TMPDIR,", gettempdir()),
            TemporaryDirectory("", "wamkit-") as folder,
        ):
            yield Path(folder, "file")
            move_in(Path(folder, "file"), url)
        return
    target = Path(absolute(url))
    make_folder(target.parent)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        _sync(draft)
        _place(draft, url)
    finally:
        with suppress(OSError):  # The first error says more.
            draft.unlink(missing_ok=True)


def move_in(file: Path, url: str, exclusive: bool = False) -> None:
    """Makes a finished local file appear whole at `url`. If `exclusive`, raises FileExistsError for one already there.

    For a local `url`, the file must lie on the same file system.
    """
    if is_local(url):
        with storage_errors("write", url):
            _sync(file)
    if not (exclusive and _create(file, url)):
        _place(file, url)
    with suppress(OSError):  # Its folder is removed later anyway.
        file.unlink()


def _sync(file: Path) -> None:
    """Flushes `file` to disk, so that a power cut cannot keep a later manifest and lose the data that it lists.

    It must never be repeated by itself: after a failure, Linux drops the data and reports success the next time.
    """
    with with_retries("write", str(file), lambda: file.open("rb")) as opened:
        os.fsync(opened.fileno())


def _place(file: Path, url: str, mode: str = "overwrite") -> None:
    def attempt(fs: AbstractFileSystem, path: str) -> None:
        if not is_local(url):
            fs.put_file(str(file), path, mode=mode)
            return
        make_folder(Path(path).parent)
        if mode == "create":
            os.link(file, path)
        else:
            file.replace(path)

    call("write", url, attempt)


def _create(file: Path, url: str) -> bool:
    """Writes `file` to `url` atomically, or raises FileExistsError if there is a file already.

    Returns False, having only checked that `url` is free, on a store with no hard links or conditional writes.
    """
    if not exists(url):
        try:
            _place(file, url, "create")
            return True
        except StoreUnavailable:
            raise
        except StorageError:
            if not exists(url):
                return False
    raise FileExistsError(f"{url} exists")


def read_json(url: str) -> Any:
    """Returns the content of the JSON file at `url`."""
    try:
        return json.loads(read_bytes(url))
    except (ValueError, RecursionError) as error:
        raise CorruptFile(f"{url} is not valid JSON: {error}") from None


def write_manifest(url: str, kind: str, version: int, content: dict[str, Any]) -> None:
    """Writes `content` with its `kind` and format `version`. Call it last, since it marks its files as complete."""
    manifest = {"format": f"wamkit-{kind}", "format_version": version, **content}
    write_bytes(url, json.dumps(manifest, indent=1, ensure_ascii=False, allow_nan=False).encode())


def read_manifest(url: str, kind: str, version: int) -> dict[str, Any]:
    """Returns the content that `write_manifest` stored. Refuses another `kind`, or a format newer than `version`."""
    return read_versioned_manifest(url, kind, version)[0]


def read_versioned_manifest(url: str, kind: str, version: int) -> tuple[dict[str, Any], int]:
    """Returns what `read_manifest` does, and also the format version in which it was stored."""
    manifest = read_json(url)
    if not isinstance(manifest, dict) or manifest.pop("format", None) != f"wamkit-{kind}":
        raise CorruptFile(f"{url} is not a wamkit {kind} manifest")
    found = manifest.pop("format_version", None)
    if not isinstance(found, int):
        raise CorruptFile(f"{url} has no format_version; restore the file")
    if found > version:
        raise UserError(f"{url} has format version {found}, and this wamkit reads up to {version}; upgrade wamkit")
    return manifest, found
