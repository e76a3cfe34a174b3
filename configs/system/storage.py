"""Reads and writes at URLs, and the manifests that commit what is stored at them.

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
from stat import S_ISLNK
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from wamkit.configs.errors import CorruptFile, StorageError, StoreUnavailable, UserError
from wamkit.configs.system.retry import storage_errors, with_retries
from wamkit.configs.system.urls import absolute, is_local, join, locate
from wamkit.configs.system.urls import resolved as resolved

T = TypeVar("T")


def call(action: str, url: str, work: Callable[[AbstractFileSystem, str], T]) -> T:
    """What `work` returns for the file system and path of `url`, under the rule of `with_retries`."""
    return with_retries(action, url, lambda: work(*locate(url)))


def _unless_absent(action: str, url: str, work: Callable[[AbstractFileSystem, str], T]) -> T | None:
    def attempt(fs: AbstractFileSystem, path: str) -> T | None:
        try:
            return work(fs, path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    return call(action, url, attempt)


def info(url: str) -> dict[str, Any] | None:
    """fsspec's description of a file or folder, with its `type` and `size`; None if it does not exist."""
    # Not `fs.exists`, which takes any error for a no.
    return _unless_absent("look at", url, lambda fs, path: fs.info(path))


def exists(url: str) -> bool:
    return info(url) is not None


def is_file(url: str) -> bool:
    return (info(url) or {}).get("type") == "file"


def size(url: str) -> int:
    """Of a file, in bytes."""
    if (found := info(url)) is None:
        raise UserError(f"{url} does not exist")
    return int(found["size"])


def list_names(url: str) -> list[str]:
    """The sorted names directly under `url`; none if it does not exist."""
    entries = _unless_absent("list", url, lambda fs, path: fs.ls(path, detail=False)) or []
    paths, own = [entry.rstrip("/") for entry in entries], locate(url)[1].rstrip("/")
    return sorted(path.rpartition("/")[2] for path in paths if path != own)


def find(url: str) -> dict[str, dict[str, Any]]:
    """The `info` of every file below a remote folder, by its path in that folder."""
    found, root = call("list", url, lambda fs, path: fs.find(path, detail=True)), locate(url)[1].rstrip("/")
    return {path[len(root) + 1 :]: details for path, details in found.items() if path != root}


def is_link(url: str) -> bool:
    return is_local(url) and bool(_unless_absent("look at", url, lambda _, path: S_ISLNK(os.lstat(path).st_mode)))


def remove(url: str) -> None:
    """Removes a file or a whole folder, if it is there. Of a symbolic link, only the link goes."""
    if is_link(url) or (info(url) or {}).get("type", "directory") != "directory":
        _unless_absent("remove", url, lambda fs, path: fs.rm_file(path))
    elif is_local(url):
        # `rmtree` stops at a file that another process has just removed.
        while exists(url):
            _unless_absent("remove", url, lambda _, path: shutil.rmtree(path))
    else:
        # One by one, since `rm` would read brackets and stars in the path as a pattern.
        for name in find(url):
            _unless_absent("remove", f"{url}/{name}", lambda fs, path: fs.rm_file(path))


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
    return _unless_absent("read", url, lambda fs, path: bytes(fs.cat_file(path)))


def read_bytes(url: str) -> bytes:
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
    return bytes(call("read", url, lambda fs, path: fs.cat_file(path, start=start, end=end)))


def write_bytes(url: str, data: bytes) -> None:
    write_with(url, lambda path: path.write_bytes(data))


def write_with(url: str, fill: Callable[[Path], object]) -> None:
    """Has `fill` write a local file, again if that fails in passing. It appears at `url` whole, or not at all."""

    def attempt() -> None:
        with _draft(url) as draft:
            fill(draft)

    with_retries("write", url, attempt)


@contextmanager
def writing(url: str) -> Iterator[Path]:
    """The same as `write_with`, for a block that cannot be run again."""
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
    target.parent.mkdir(parents=True, exist_ok=True)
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
    """Otherwise a power cut could keep a later manifest and lose the data that it vouches for.

    It must never be repeated by itself: after a failure, Linux drops the data and reports success the next time.
    """
    with with_retries("write", str(file), lambda: file.open("rb")) as opened:
        os.fsync(opened.fileno())


def _place(file: Path, url: str, mode: str = "overwrite") -> None:
    def attempt(fs: AbstractFileSystem, path: str) -> None:
        if not is_local(url):
            fs.put_file(str(file), path, mode=mode)
            return
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        (os.link if mode == "create" else os.replace)(file, path)

    call("write", url, attempt)


def _create(file: Path, url: str) -> bool:
    """False on a store that has no hard links or conditional writes, where a look beforehand must do."""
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
    try:
        return json.loads(read_bytes(url))
    except (ValueError, RecursionError) as error:
        raise CorruptFile(f"{url} is not valid JSON: {error}") from None


def write_manifest(url: str, kind: str, version: int, content: dict[str, Any]) -> None:
    """Commits a stored thing. Write it after everything that it lists."""
    manifest = {"format": f"wamkit-{kind}", "format_version": version, **content}
    write_bytes(url, json.dumps(manifest, indent=1, ensure_ascii=False, allow_nan=False).encode())


def read_manifest(url: str, kind: str, version: int) -> dict[str, Any]:
    """The content that `write_manifest` stored, if it is of that kind and no newer than `version`."""
    return read_versioned_manifest(url, kind, version)[0]


def read_versioned_manifest(url: str, kind: str, version: int) -> tuple[dict[str, Any], int]:
    """Returns what `read_manifest` does, and also the format version in which it was stored."""
    manifest = read_json(url)
    if not isinstance(manifest, dict) or manifest.pop("format", None) != f"wamkit-{kind}":
        raise CorruptFile(f"{url} is not a wamkit {kind} manifest")
    if not isinstance(found := manifest.pop("format_version", None), int):
        raise CorruptFile(f"{url} has no format_version; restore the file")
    if found > version:
        raise UserError(f"{url} has format version {found}, and this wamkit reads up to {version}; upgrade wamkit")
    return manifest, found
