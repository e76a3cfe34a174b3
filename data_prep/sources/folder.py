"""The files of a source, listed once. Readers open only what is listed, so no path in metadata leads outside."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.configs.system.retry import with_retries
from wamkit.data_prep.sources.episodes import hash_bytes

# A local source up to this size is recognised by its content, and a larger one by sizes and modification times.
HASHED_BYTES = 256 << 20
SAMPLED_BYTES = 1 << 20
REMOTE_BLOCK = 4 << 20
_LFS_POINTER = b"version https://git-lfs"
_LFS_SIZES = range(126, 142)  # in bytes, of a pointer file


class FileInfo(NamedTuple):
    """What a listing says about one file."""

    size: int
    version: str  # the modification time or the store's tag


@dataclass(frozen=True)
class SourceFolder:
    """The files of a source, on disk or in an object store. A reader opens all of its files through this.

    Attributes:
        url: The folder's absolute path or URL.
        files: Every file at any depth, by its path below `url`. Hidden files are left out.
    """

    url: str
    files: dict[str, FileInfo]
    _hashes: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def locate(self, path: str) -> str:
        """Returns the full URL of `path`."""
        return storage.join(self.url, path)

    def only(self, keep: Callable[[str], object]) -> "SourceFolder":
        """Returns the same folder with only the files for whose path `keep` returns a true value."""
        return SourceFolder(self.url, {path: file for path, file in self.files.items() if keep(path)})

    def split(self, roots: Iterable[str]) -> list["SourceFolder"]:
        """Returns a folder for each of the paths in `roots`, where "" stands for this folder itself.

        Each file goes to the nearest root above it. A file that is below none of them is left out.
        """
        parts = {root: SourceFolder(self.locate(root).rstrip("/"), {}) for root in sorted(set(roots))}
        for path, file in self.files.items():
            root = posixpath.dirname(path)
            while root and root not in parts:
                root = posixpath.dirname(root)
            if root in parts:
                parts[root].files[path.removeprefix(f"{root}/")] = file
        return list(parts.values())

    def open(self, path: str) -> IO[bytes]:
        """Opens the listed file `path` for reading bytes. The file is seekable, also when it is remote."""
        if path not in self.files:
            raise FileNotFoundError(f"{self.locate(path)} does not exist")
        url = self.locate(path)
        if self.files[path].size in _LFS_SIZES and storage.read_bytes(url).startswith(_LFS_POINTER):
            raise UserError(f"{url} is only a Git LFS pointer; run `git lfs pull` in its repository")
        if storage.is_local(url):
            return with_retries("read", url, lambda: Path(url).open("rb"))
        # Video and HDF5 jump between an index and the data, so a few blocks are kept.
        caching = {"block_size": REMOTE_BLOCK, "cache_type": "blockcache", "cache_options": {"maxblocks": 8}}
        return cast(IO[bytes], storage.RemoteFile(url, self.files[path].size, **caching))

    def read_bytes(self, path: str, start: int = 0, size: int = -1) -> bytes:
        """Returns `size` bytes of the file `path` from byte `start`. By default it returns them all."""

        def read() -> bytes:
            with self.open(path) as file:
                file.seek(start)
                return file.read(size)

        return with_retries("read", self.locate(path), read)

    def read_text(self, path: str) -> str:
        """Returns the content of the UTF-8 file `path`."""
        try:
            return self.read_bytes(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{self.locate(path)} is not UTF-8 text; save it as UTF-8") from None

    def read_json(self, path: str) -> dict[str, Any]:
        """Returns the JSON object in the file `path`."""
        return _parse_object(self.read_text(path), self.locate(path))

    def read_json_lines(self, path: str) -> Iterator[dict[str, Any]]:
        """Yields the JSON object on each line of the file `path`."""
        for number, line in enumerate(self.read_text(path).split("\n"), 1):
            if line.strip():
                yield _parse_object(line, f"{self.locate(path)}, line {number},")

    def hash(self, path: str) -> str:
        """Returns a hash of all bytes of the file `path`. A process reads each file for this only once."""

        def read() -> str:
            with self.open(path) as file:
                return hash_bytes(iter(partial(file.read, REMOTE_BLOCK), b""))

        if path not in self._hashes:
            self._hashes[path] = with_retries("read", self.locate(path), read)
        return self._hashes[path]

    def stamps(self) -> dict[str, str]:
        """Returns a string for each file, which changes when the file does."""
        stamps = {path: f"{file.size} {file.version}" for path, file in self.files.items()}
        if not storage.is_local(self.url):
            return stamps
        if sum(file.size for file in self.files.values()) > HASHED_BYTES:
            # Two tasks' raw episodes have the same names and sizes, and some copies give all files the same time.
            size, path = max((file.size, path) for path, file in self.files.items())
            sample = self.read_bytes(path, max(0, size - SAMPLED_BYTES) // 2, SAMPLED_BYTES)
            stamps[path] += hashlib.sha256(sample).hexdigest()[:16]
            return stamps
        stamps = dict.fromkeys(self.files, "empty")
        for path, file in self.files.items():
            if file.size:
                stamps[path] = storage.call("read", self.locate(path), _hash_file)
        return stamps


def _hash_file(_: object, path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _parse_object(text: str, location: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise UserError(f"{location} is not valid JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{location} is nested too deeply to be a dataset's metadata") from None
    if not isinstance(content, dict):
        raise UserError(f"{location} should be a JSON object")
    return content


def list_folder(url: str) -> SourceFolder:
    """Lists the files below `url`. If `url` is one file, the result has only it and its `.txt` caption."""
    if not storage.exists(url):
        raise UserError(f"{url} does not exist")
    url = storage.absolute(url)
    if storage.is_file(url):
        return _list_one_file(url)
    if storage.is_local(url):
        return SourceFolder(url, with_retries("list", url, lambda: dict(_walk(Path(url), "", ()))))
    files = {path: _file_info(info) for path, info in storage.find(url).items()}
    return SourceFolder(url, files).only(lambda path: not any(map(_is_hidden, path.split("/"))))


def _list_one_file(url: str) -> SourceFolder:
    caption = url.rpartition(".")[0] + ".txt"
    files = {}
    for path in (url, caption):
        info = storage.info(path)
        if info and info["type"] == "file":
            files[path.rpartition("/")[2]] = _file_info(info)
    return SourceFolder(url.rpartition("/")[0], files)


def _file_info(info: dict[str, Any]) -> FileInfo:
    tag = next((info[key] for key in ("ETag", "etag", "blob_id") if info.get(key)), None)
    return FileInfo(info["size"], str(tag or info.get("mtime", "")).partition(".")[0])


def _is_hidden(name: str) -> bool:
    return not name or name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, FileInfo]]:
    """Yields the files below `folder`. Unlike fsspec it follows links, of which the Hub cache is made."""
    real_path = folder.resolve()
    if real_path in ancestors:
        return
    for entry in list(os.scandir(folder)):
        if _is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*ancestors, real_path))
        elif entry.is_file():
            yield prefix + entry.name, FileInfo(entry.stat().st_size, str(int(entry.stat().st_mtime)))
        else:
            yield prefix + entry.name, FileInfo(0, "a dead link")


def last_names(url: str, count: int) -> list[str]:
    """Returns the last `count` names in `url`. Never the bucket or host, since models publish these names."""
    return [name for name in re.sub(r"^\w+://[^/]*", "", url).split("/") if name][-count:]


def natural_key(name: str) -> list[Any]:
    """Returns a sort key for `name` that puts `episode_2` before `episode_10`."""
    return [(int(piece) if index % 2 else 0, piece) for index, piece in enumerate(re.split(r"(\d+)", name))]
