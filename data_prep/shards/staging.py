"""Files are written aside and then moved into a shard set whole, so that a killed job leaves nothing among them."""

import io
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.configs.system.retry import storage_errors, with_retries
from wamkit.data_prep.shards.layout import FORMAT_VERSION, Checksum, digest

UNFINISHED = "unfinished"


class _NamingFile(io.FileIO):
    """A file whose write errors name it, which Python's error for a full disk does not."""

    def write(self, data: Any) -> int:
        with storage_errors("write", str(self.name)):
            return super().write(data)


class StagingArea:
    """A private local folder in which files are written before they are published.

    For local shards it lies inside them, so that publishing is a rename.

    Args:
        url: The shard set.
        owner: A source's key or another label, by which `clear_stages` finds the folder after a kill.
    """

    def __init__(self, url: str, owner: str) -> None:
        self.url = url
        parent, prefix = _stage_location(url, owner)

        def make() -> Path:
            storage.make_folder(parent)
            return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))

        self.folder = with_retries("write in", str(parent), make)

    def create(self, name: str) -> io.BufferedWriter:
        """Returns the new staged file `name`, open for writing."""
        path = str(self.folder / name)
        return io.BufferedWriter(with_retries("write", path, lambda: _NamingFile(path, "w")), 1 << 20)

    def publish(self, name: str, path: str, exclusive: bool = False) -> None:
        """Moves the staged file `name` to `path` in the shard set. If `exclusive`, it must not exist yet."""
        try:
            storage.move_in(self.folder / name, storage.join(self.url, path), exclusive)
        except FileExistsError:
            if not exclusive:
                raise
            raise UserError(
                f"another job wrote {path} in {self.url} at the same moment; run `wam prepare` again"
            ) from None

    def publish_manifest(self, path: str, kind: str, content: dict[str, Any], exclusive: bool = False) -> None:
        """Writes `content` as a manifest of that `kind`, and publishes it at `path`."""
        storage.write_manifest(str(self.folder / "manifest"), kind, FORMAT_VERSION, content)
        self.publish("manifest", path, exclusive)

    def checksum(self, name: str) -> Checksum:
        """Returns the checksum of the staged file `name`."""

        def read(_: object, path: str) -> Checksum:
            crc = 0
            with Path(path).open("rb") as file:
                while block := file.read(1 << 20):
                    crc = zlib.crc32(block, crc)
                return Checksum(size=file.tell(), crc=crc)

        return storage.call("read", str(self.folder / name), read)

    def close(self) -> None:
        """Removes the folder, with any file that was not published."""
        shutil.rmtree(self.folder, ignore_errors=True)


def _stage_location(url: str, owner: str) -> tuple[Path, str]:
    """Returns the folder that holds the staging areas of `owner`, and the start of their names."""
    if storage.is_local(url):
        return Path(storage.absolute(url), UNFINISHED), f"wamkit-{owner}-"
    return Path(tempfile.gettempdir()), f"wamkit-{digest(storage.absolute(url))}-{owner}-"


def clear_stages(url: str, owners: list[str]) -> None:
    """Removes the staging areas that killed processes of `owners` left. Others may still be in use."""
    for owner in owners:
        parent, prefix = _stage_location(url, owner)
        for name in storage.list_names(str(parent)):
            if name.startswith(prefix):
                shutil.rmtree(parent / name, ignore_errors=True)
    if storage.is_local(url):
        with suppress(OSError):  # unless it is in use
            Path(storage.absolute(url), UNFINISHED).rmdir()
