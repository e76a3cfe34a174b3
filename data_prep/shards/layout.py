"""The stored form of a shard set: where each file lies, and the records in it. See docs/shards.md."""

import hashlib
import json
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from wamkit.configs.base import Frozen, Text
from wamkit.configs.errors import UserError
from wamkit.configs.load import validate
from wamkit.configs.spec import Inputs
from wamkit.configs.system import storage

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SETTINGS = "settings.json"

Kind = Literal["windows", "text"]

# The index's tables are bare arrays of these rows, so that they can be appended to and mapped.
_RANGE = [("offset", "<u8"), ("size", "<u4"), ("crc", "<u4"), ("part", "<u4")]
ROWS: dict[Kind, np.dtype] = {
    "text": np.dtype(_RANGE),
    "windows": np.dtype([*_RANGE, ("episode", "<u4"), ("frame", "<u4"), ("text", "<u4")]),
}


def moments_row(size: int) -> np.dtype:
    return np.dtype([("count", "<i8"), *((name, "<f8", (size,)) for name in ("min", "max", "mean", "m2"))])


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


class Part(NamedTuple):
    kind: Kind
    number: int


class EpisodeRecord(NamedTuple):
    number: int
    name: str
    task: str


class Source(Frozen):
    """A source as it is to be stored, known before any of it is encoded."""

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
        # Spelled out, since a field added in a later release must not move the files of an old source.
        shape = [self.tiles, self.action_dim, self.state_dim, self.window_parts, self.text_parts]
        return digest([self.name, self.fingerprint, *shape])

    @property
    def episode_row(self) -> np.dtype:
        counts = [(name, "<i8") for name in ("number", "task", "windows", "frames")]
        return np.dtype([*counts, ("action", moments_row(self.action_dim)), ("state", moments_row(self.state_dim))])

    def parts(self, kind: Kind) -> list[Part]:
        return [Part(kind, number) for number in range(self.window_parts if kind == "windows" else self.text_parts)]


class Skipped(Frozen):
    episode: int
    name: str
    cause: str


class Checksum(Frozen):
    size: int
    crc: int


class StoredSource(Frozen):
    source: Source
    episodes: int
    windows: int
    frames: int
    instructions: int
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...] = ()  # on episodes that are kept, such as a dead camera
    index: dict[str, Checksum]  # of each file in its index folder


class ShardManifest(Frozen):
    version: int
    inputs: Inputs
    settings: dict[str, Any]
    sources: tuple[StoredSource, ...]


def tar_path(key: str, part: Part) -> str:
    # S3 limits the request rate of each prefix, so the tars are spread over 256.
    name = f"{key}-{part.number:06d}.tar"
    return f"{'shards' if part.kind == 'windows' else 'text'}/{digest(name)[:2]}/{name}"


def window_key(key: str, episode: int, frame: int) -> str:
    """Returns the WebDataset key of the window at that `episode` and `frame` of the source `key`."""
    return f"{key}-{episode:07d}-{frame:07d}"


def part_path(key: str, part: Part) -> str:
    return f"parts/{key}/{part.kind}-{part.number:06d}.json"


def index_path(key: str, name: str) -> str:
    return f"index/{key}/{name}"


def version_path(version: int) -> str:
    return f"versions/{version:06d}.json"


def is_shard_set(url: str) -> bool:
    """Returns whether `url` is an output of `wam prepare`, finished or not.

    It asks the store, so a caller that must work offline should not pass an `hf://` URL.
    """

    def has(*names: str) -> bool:
        return all(storage.exists(storage.join(url, name)) for name in names)

    return has(MANIFEST, "index") or has(SETTINGS, "parts")


def is_format_1(details: dict[str, Any]) -> bool:
    """Returns whether a source's `details` were stored in format version 1, which has no value names or ranges."""
    return "profiles" not in details


def read_version(url: str, version: int | None = None) -> ShardManifest:
    """That version of the manifest, or the latest."""
    location = storage.join(url, MANIFEST if version is None else version_path(version))
    if not storage.exists(location):
        if storage.exists(storage.join(url, MANIFEST)):
            raise UserError(f"the shards at {url} have no version {version}; are they the ones the run began on?")
        if storage.exists(storage.join(url, SETTINGS)):
            raise UserError(f"the shards at {url} are not finished; run the same `wam prepare` again")
        raise UserError(f"there are no shards at {url} (no {MANIFEST}); make them with `wam prepare`")
    return validate(ShardManifest, storage.read_manifest(location, "shards", FORMAT_VERSION), location)


def latest(url: str) -> ShardManifest | None:
    return read_version(url) if storage.exists(storage.join(url, MANIFEST)) else None
