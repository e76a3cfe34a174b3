"""The files of a source, listed once. Readers open only what is listed, so no path in metadata leads outside."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.configs.system.retry import with_retries

# Up to this size local files are known by their content, and beyond it by size and time of change.
HASHED_BYTES = 256 << 20
SAMPLED_BYTES = 1 << 20
REMOTE_BLOCK = 4 << 20
_LFS_POINTER, _LFS_SIZES = b"version https://git-lfs", range(126, 142)


class File(NamedTuple):
    size: int
    version: str  # the time of change or the store's tag


@dataclass(frozen=True)
class SourceFolder:
    url: str
    files: dict[str, File]  # by path below `url`

    def locate(self, path: str) -> str:
        return storage.join(self.url, path)

    def only(self, keep: Callable[[str], object]) -> "SourceFolder":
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
        if path not in self.files:
            raise FileNotFoundError(f"{self.locate(path)} does not exist")
        if self.files[path].size in _LFS_SIZES and storage.read_bytes(self.locate(path)).startswith(_LFS_POINTER):
            raise UserError(f"{self.locate(path)} is only a Git LFS pointer; run `git lfs pull` in its repository")
        url = self.locate(path)
        if storage.is_local(url):
            return with_retries("read", url, lambda: Path(url).open("rb"))
        # Video and HDF5 jump between an index and the data, so a few blocks are kept.
        caching = {"block_size": REMOTE_BLOCK, "cache_type": "blockcache", "cache_options": {"maxblocks": 8}}
        return cast(IO[bytes], storage.RemoteFile(url, self.files[path].size, **caching))

    def read_bytes(self, path: str, start: int = 0, size: int = -1) -> bytes:
        def read() -> bytes:
            with self.open(path) as file:
                file.seek(start)
                return file.read(size)

        return with_retries("read", self.locate(path), read)

    def read_text(self, path: str) -> str:
        try:
            return self.read_bytes(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{self.locate(path)} is not UTF-8 text; save it as UTF-8") from None

    def read_json(self, path: str) -> dict[str, Any]:
        return _parse_object(self.read_text(path), self.locate(path))

    def read_json_lines(self, path: str) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(self.read_text(path).split("\n"), 1):
            if line.strip():
                yield _parse_object(line, f"{self.locate(path)}, line {number},")

    def stamps(self) -> dict[str, str]:
        """For each file, a word that changes when the file does."""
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
        for path in (path for path, file in self.files.items() if file.size):
            stamps[path] = storage.call("read", self.locate(path), _hash_file)
        return stamps


def _hash_file(_: object, path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _parse_object(text: str, origin: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise UserError(f"{origin} is not valid JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply to be a dataset's metadata") from None
    if not isinstance(content, dict):
        raise UserError(f"{origin} should be a JSON object")
    return content


def list_folder(url: str) -> SourceFolder:
    """All files under `url` but hidden ones. If it is one file, its folder with that file and its `.txt`."""
    if not storage.exists(url):
        raise UserError(f"{url} does not exist")
    url = storage.absolute(url)
    if storage.is_file(url):
        infos = {path: storage.info(path) for path in (url, url.rpartition(".")[0] + ".txt")}
        files = {
            path.rpartition("/")[2]: _file(info) for path, info in infos.items() if info and info["type"] == "file"
        }
        return SourceFolder(url.rpartition("/")[0], files)
    if storage.is_local(url):
        return SourceFolder(url, with_retries("list", url, lambda: dict(_walk(Path(url), "", ()))))
    found = storage.find(url)
    return SourceFolder(
        url, {path: _file(info) for path, info in found.items() if not any(map(_is_junk, path.split("/")))}
    )


def _file(info: dict[str, Any]) -> File:
    tag = next((info[key] for key in ("ETag", "etag", "blob_id") if info.get(key)), None)
    return File(info["size"], str(tag or info.get("mtime", "")).partition(".")[0])


def _is_junk(name: str) -> bool:
    return not name or name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[tuple[str, File]]:
    """Follows links, as fsspec does not: datasets are often linked together, and the Hub cache is all links."""
    if (real := folder.resolve()) in above:
        return
    for entry in list(os.scandir(folder)):
        if _is_junk(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield prefix + entry.name, File(entry.stat().st_size, str(int(entry.stat().st_mtime)))
        else:
            yield prefix + entry.name, File(0, "a dead link")


def last_names(url: str, count: int) -> list[str]:
    """The end of a path, without bucket or host: names taken from it are published with a model."""
    return [name for name in re.sub(r"^\w+://[^/]*", "", url).split("/") if name][-count:]


def natural_key(name: str) -> list[Any]:
    """A sort key that puts `episode_2` before `episode_10`."""
    return [(int(piece) if index % 2 else 0, piece) for index, piece in enumerate(re.split(r"(\d+)", name))]
