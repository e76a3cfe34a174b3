"""The stored form of a shard set: where each file lies, and the records in it. See docs/shards.md."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from wamkit.configs.base import Frozen, Text
from wamkit.configs.errors import UserError
from wamkit.configs.load import validate
from wamkit.configs.spec import Inputs
from wamkit.configs.system import storage
from wamkit.data_prep.markers import MANIFEST, SETTINGS

FORMAT_VERSION = 2
CLEAN_EVERY = 8  # Validation needs clean windows, and any episode may be chosen for it.
ROBOTS = "robots"  # The folder in a shard set that holds a further shard set for each further robot.

Kind = Literal["windows", "text"]

# The index's tables are bare arrays of these rows, so that they can be appended to and mapped.
_RANGE = [("offset", "<u8"), ("size", "<u4"), ("crc", "<u4"), ("part", "<u4")]
ROWS: dict[Kind, np.dtype] = {
    "text": np.dtype(_RANGE),
    "windows": np.dtype([*_RANGE, ("episode", "<u4"), ("frame", "<u4"), ("text", "<u4")]),
}


def moments_row(size: int) -> np.dtype:
    """Returns the record type that holds the mergeable statistics of `size` values."""
    vectors = [(name, "<f8", (size,)) for name in ("min", "max", "mean", "m2")]
    return np.dtype([("count", "<i8"), *vectors])


def digest(content: Any) -> str:
    """Returns a hash of the JSON `content`, as 16 hex digits. Stored file names depend on it."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


class Part(NamedTuple):
    """One tar file of a source, which is also the unit of work in `wam prepare`."""

    kind: Kind
    number: int


class EpisodeRecord(NamedTuple):
    """What the index records about an episode, apart from counts and statistics."""

    number: int
    name: str
    task: str


class Source(Frozen):
    """A source as it will be stored. All of this is known before any of it is encoded."""

    name: Text
    fingerprint: str
    tiles: tuple[bool, ...]  # which of the image's tiles it fills
    action_dim: NonNegativeInt  # 0 when it has no actions
    state_dim: NonNegativeInt  # 0 when it has no state
    window_parts: NonNegativeInt
    text_parts: NonNegativeInt
    details: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    @property
    def key(self) -> str:
        """The hash that names this source's files."""
        # The fields are listed, since a field added in a later release must not move the files of an old source.
        shape = [self.tiles, self.action_dim, self.state_dim, self.window_parts, self.text_parts]
        return digest([self.name, self.fingerprint, *shape])

    @property
    def earlier_keys(self) -> list[str]:
        """The keys of its earlier versions, oldest first. Runs may still use their files."""
        return list(self.details.get("replaces", ()))

    @property
    def episode_row(self) -> np.dtype:
        """The record type of its `episodes.bin`."""
        counts = [(name, "<i8") for name in ("number", "task", "windows", "frames")]
        return np.dtype([*counts, ("action", moments_row(self.action_dim)), ("state", moments_row(self.state_dim))])

    @property
    def stride(self) -> int:
        """The number of frames from the start of one window to the start of the next."""
        return int(self.details.get("reading", {}).get("stride", 1))

    @property
    def copies(self) -> int:
        """How many rows each window has. Copy c of an episode's window w is that episode's row w · copies + c."""
        return int(self.details.get("reading", {}).get("copies", 1))

    @property
    def clean_every(self) -> int:
        """Copy 0 of every so many windows of an episode, from its first, is not augmented."""
        return CLEAN_EVERY if self.details.get("reading", {}).get("augment") else 1

    def is_augmented(self, frame: int, copy: int) -> bool:
        """Returns whether that `copy` of the window at `frame` of an episode is augmented."""
        return copy > 0 or frame // self.stride % self.clean_every > 0

    def parts(self, kind: Kind) -> list[Part]:
        """Returns its parts of that `kind`, in order."""
        count = self.window_parts if kind == "windows" else self.text_parts
        return [Part(kind, number) for number in range(count)]


class Skipped(Frozen):
    """An episode that was left out, with the cause."""

    episode: int
    name: str
    cause: str


class Checksum(Frozen):
    """The size of a file in bytes, and its CRC-32."""

    size: int
    crc: int


class StoredSource(Frozen):
    """A committed source, with its counts and the checksums of its index."""

    source: Source
    episodes: int
    windows: int
    frames: int
    instructions: int
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...] = ()  # on episodes that are kept, such as a dead camera
    index: dict[str, Checksum]  # of each file in its index folder


class ShardManifest(Frozen):
    """One version of a shard set: the model inputs that it holds, its settings and its sources."""

    version: int
    inputs: Inputs
    settings: dict[str, Any]
    sources: tuple[StoredSource, ...]

    @property
    def given_robot(self) -> str | None:
        """The name that `prepare.robot` gave to the robot of this shard set, if it gave one."""
        return next(filter(None, (stored.source.details.get("robot") for stored in self.sources)), None)

    @property
    def robot(self) -> str:
        """The name of this shard set's robot: the given one, or else that of its first source with actions."""
        sources = [stored.source for stored in self.sources]
        return self.given_robot or next((source for source in sources if source.action_dim), sources[0]).name


def tar_path(key: str, part: Part) -> str:
    """Returns the path of the tar of `part`, for the source `key`."""
    # S3 limits the request rate of each prefix, so the tars are spread over 256.
    name = f"{key}-{part.number:06d}.tar"
    folder = "shards" if part.kind == "windows" else "text"
    return f"{folder}/{digest(name)[:2]}/{name}"


def window_key(key: str, episode: int, frame: int, copy: int = 0) -> str:
    """Returns the WebDataset key of that `copy` of the window at that `episode` and `frame` of the source `key`."""
    return f"{key}-{episode:07d}-{frame:07d}" + (f"-{copy:02d}" if copy else "")


def part_path(key: str, part: Part) -> str:
    """Returns the path of the file that marks `part` of the source `key` as finished."""
    return f"parts/{key}/{part.kind}-{part.number:06d}.json"


def index_path(key: str, name: str) -> str:
    """Returns the path of the index file `name` of the source `key`."""
    return f"index/{key}/{name}"


def version_path(version: int) -> str:
    """Returns the path of that `version` of the manifest."""
    return f"versions/{version:06d}.json"


def is_format_1(details: dict[str, Any]) -> bool:
    """Returns whether a source's `details` were stored in format version 1, which has no value names or ranges."""
    return "profiles" not in details


def read_version(url: str, version: int | None = None) -> ShardManifest:
    """Returns that `version` of the manifest at `url`, by default the latest, or raises `UserError`."""
    location = storage.join(url, MANIFEST if version is None else version_path(version))
    if not storage.exists(location):
        if storage.exists(storage.join(url, MANIFEST)):
            raise UserError(f"the shards at {url} have no version {version}; are they the ones the run began on?")
        if storage.exists(storage.join(url, SETTINGS)):
            raise UserError(f"the shards at {url} are not finished; run the same `wam prepare` again")
        raise UserError(f"there are no shards at {url} (no {MANIFEST}); make them with `wam prepare`")
    return validate(ShardManifest, storage.read_manifest(location, "shards", FORMAT_VERSION), location)


def robot_sets(url: str) -> list[str]:
    """Returns `url`, and the finished shard set of each further robot that was prepared into it, by name."""
    below = [storage.join(url, ROBOTS, name) for name in storage.list_names(storage.join(url, ROBOTS))]
    with ThreadPoolExecutor(32) as pool:
        is_finished = pool.map(storage.exists, [storage.join(folder, MANIFEST) for folder in below])
        return [url, *compress(below, is_finished)]


def latest(url: str) -> ShardManifest | None:
    """Returns the latest manifest at `url`, or None if nothing is committed there."""
    return read_version(url) if storage.exists(storage.join(url, MANIFEST)) else None
