"""Finds out what is stored at a URL, and reads no content. Use these functions through `storage`."""

import os
from collections.abc import Callable
from stat import S_ISLNK
from typing import Any

from fsspec import AbstractFileSystem

from wamkit.configs.errors import UserError
from wamkit.configs.system.retry import with_retries
from wamkit.configs.system.urls import is_local, locate


def call[T](action: str, url: str, work: Callable[[AbstractFileSystem, str], T]) -> T:
    """Calls `work` with the file system and path of `url`, through `with_retries`, and returns its result."""
    return with_retries(action, url, lambda: work(*locate(url)))


def call_unless_absent[T](action: str, url: str, work: Callable[[AbstractFileSystem, str], T]) -> T | None:
    """Does what `call` does, but returns None if nothing is at `url`."""

    def attempt(fs: AbstractFileSystem, path: str) -> T | None:
        try:
            return work(fs, path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    return call(action, url, attempt)


def info(url: str) -> dict[str, Any] | None:
    """Returns fsspec's description of a file or folder, with its `type` and `size`, or None if it is absent."""
    # `fs.exists` would take any error to mean "absent".
    return call_unless_absent("look at", url, lambda fs, path: fs.info(path))


def exists(url: str) -> bool:
    """Returns whether there is a file or folder at `url`."""
    return info(url) is not None


def is_file(url: str) -> bool:
    """Returns whether there is a file at `url`."""
    return (info(url) or {}).get("type") == "file"


def size(url: str) -> int:
    """Returns the size in bytes of the file at `url`."""
    if (found := info(url)) is None:
        raise UserError(f"{url} does not exist")
    return int(found["size"])


def list_names(url: str) -> list[str]:
    """Returns the sorted names directly under `url`. A folder that does not exist has none."""
    entries = call_unless_absent("list", url, lambda fs, path: fs.ls(path, detail=False)) or []
    paths = [entry.rstrip("/") for entry in entries]
    folder = locate(url)[1].rstrip("/")
    return sorted(path.rpartition("/")[2] for path in paths if path != folder)


def find(url: str) -> dict[str, dict[str, Any]]:
    """Returns the `info` of every file below the remote folder `url`, by its path in that folder."""
    found = call("list", url, lambda fs, path: fs.find(path, detail=True))
    root = locate(url)[1].rstrip("/")
    return {path[len(root) + 1 :]: details for path, details in found.items() if path != root}


def is_link(url: str) -> bool:
    """Returns whether `url` is a local symbolic link."""
    return is_local(url) and bool(call_unless_absent("look at", url, lambda _, path: S_ISLNK(os.lstat(path).st_mode)))
