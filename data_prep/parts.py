"""Cuts one source into parts. The cut depends on the source and the settings, never on who does the work."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import SourceSettings
from wamkit.data_prep import shards
from wamkit.data_prep.shards.layout import digest
from wamkit.data_prep.sources import FoundSource
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.checks import reader_fault
from wamkit.data_prep.sources.episodes import SourceEpisode
from wamkit.data_prep.sources.health import Profile, profile_values
from wamkit.data_prep.sources.targets import check_thinning
from wamkit.data_prep.windows import Segment

PART_INSTRUCTIONS = 512
MAX_FRAMES = 5_000_000  # more than a day at 50 fps
# These are hashed only when set, so that a source keeps the key that it had in format version 1.
WINDOW_DEFAULTS = {"thin": 1, "augment": False, "copies": 1}
OPTIONAL_READING = ("action_names", "state_names", "resize_first")


@dataclass(frozen=True)
class SourcePlan:
    """All that a process needs in order to encode any part of one source."""

    source: shards.Source
    url: str
    reader: SourceReader
    cameras: dict[str, str]  # the reader's camera for each tile that it fills
    parts: list[list[Segment]]
    stamps: list[str]  # of the files that each part reads
    problems: list[str]
    profiles: dict[str, Profile]  # of its action and its state
    replaces: shards.StoredSource | None = None  # the stored version of a source that has changed

    def replacing(self, stored: shards.StoredSource) -> "SourcePlan":
        """Returns this plan as that of the next version of the source `stored`."""
        old = stored.source
        details = self.source.details | {"replaces": [*old.earlier_keys, old.key]}
        if "robot" in old.details:
            details["robot"] = old.details["robot"]
        # A new key keeps its files apart from those of every earlier version, even one with the same layout.
        fingerprint = digest([self.source.fingerprint, old.key])
        source = self.source.model_copy(update={"fingerprint": fingerprint, "details": details})
        return replace(self, source=source, replaces=stored)

    @cached_property
    def _instruction_numbers(self) -> dict[str, int]:
        return {instruction: number for number, instruction in enumerate(self.reader.instructions)}

    def instruction_number(self, instruction: str) -> int:
        """Returns the row of `instruction` in the source's table of text embeddings."""
        if instruction not in self._instruction_numbers:
            raise reader_fault(self.reader, f"rows() gave {instruction!r:.100}, which is not in its `instructions`")
        return self._instruction_numbers[instruction]

    def count_windows(self, part: int) -> int:
        """Returns the number of windows in window part number `part`, with their copies."""
        windows = sum(len(range(start, stop, self.source.stride)) for _, start, stop in self.parts[part])
        return windows * self.source.copies

    def instructions(self, part: int) -> Sequence[str]:
        """Returns the instructions in text part number `part`."""
        return self.reader.instructions[part * PART_INSTRUCTIONS : (part + 1) * PART_INSTRUCTIONS]


def plan_source(
    dataset: FoundSource,
    reader: SourceReader,
    stamps: dict[str, str],
    tiles: dict[str, str | None],
    fps: float,
    part_windows: int,
) -> SourcePlan:
    """Lists the episodes of a source and cuts them into parts.

    Args:
        dataset: The source.
        reader: Its reader.
        stamps: The result of `SourceFolder.stamps` for its files.
        tiles: For each tile, the reader's camera that fills it, or None.
        fps: The frame rate of the shards.
        part_windows: How many windows a part should hold.
    """
    cameras = {tile: camera for tile, camera in tiles.items() if camera}
    episodes = list(map(_check_length, reader.checked_episodes(list(cameras.values()), fps)))
    if not episodes:
        raise UserError(f"{dataset.url} has no episodes")
    _check_text([dataset.name, *(episode.name for episode in episodes), *reader.instructions], dataset.url)
    settings = dataset.settings
    parts = _cut(episodes, settings.stride, max(1, part_windows // settings.copies), reader.divisible)
    optional = settings.model_dump(mode="json", include=set(OPTIONAL_READING))
    reading = _reading(reader, tiles) | {key: value for key, value in optional.items() if value}
    check_thinning(reader, episodes)
    profiles = profile_values(reader, episodes)
    details = {
        "format": reader.format,
        "reading": {**reading, **optional, **reader.options},
        "without_instruction": 0 if settings.instruction else reader.without_instruction,
        "content": digest(stamps),
        "asked": settings_digest(settings),
        "left_out": dataset.left_out(reader, list(cameras.values())),
        "profiles": {kind: profile.model_dump(mode="json") for kind, profile in profiles.items()},
        "orders": reader.orders,
        "trusted": settings.trust_values,
    }
    if settings.robot:
        details["robot"] = settings.robot
    shared_files = _shared_stamp(reader, stamps, episodes)
    if not reader.has_own_hash:
        details["shared_files"] = shared_files  # on which the frames may depend in ways that this hash cannot see
    source = shards.Source(
        name=dataset.name,
        fingerprint=_fingerprint(reader, reading, parts),
        tiles=tuple(camera is not None for camera in tiles.values()),
        action_dim=reader.action_dim,
        state_dim=reader.state_dim,
        window_parts=len(parts),
        text_parts=math.ceil(len(reader.instructions) / PART_INSTRUCTIONS),
        details=details,
    )
    problems = [f"{episode.name}: {episode.problem}" for episode in episodes if episode.problem]
    part_stamps = _part_stamps(shared_files, stamps, parts)
    return SourcePlan(source, dataset.url, reader, cameras, parts, part_stamps, problems, profiles)


def _reading(reader: SourceReader, tiles: dict[str, str | None]) -> dict[str, Any]:
    """Returns the choices that decide what is stored of a source."""
    changed = reader.settings.model_dump(include=set(WINDOW_DEFAULTS), exclude_defaults=True)
    return changed | {
        "cameras": list(tiles.values()),
        "action": list(reader.action),
        "state": list(reader.state),
        **reader.settings.model_dump(include={"task", "stride", "swap_red_blue"}),
        "instruction": reader.settings.instruction if reader.without_instruction else None,
    }


def _fingerprint(reader: SourceReader, reading: dict[str, Any], parts: list[list[Segment]]) -> str:
    # File contents and the reader's options are left to each part's stamp, so that a job may go on after mending them.
    layout = []
    for part in parts:
        layout.append([(episode.number, episode.name, episode.length, start, stop) for episode, start, stop in part])
    return digest([reading, _hash(layout), _hash(reader.instructions), *sorted(reader.orders.items())])


def _shared_stamp(reader: SourceReader, stamps: dict[str, str], episodes: Sequence[SourceEpisode]) -> str:
    """Returns a hash of the files that no one episode owns, such as a table of instructions. They may matter to any."""
    owned = {path for episode in episodes for path in episode.files}
    return digest([reader.options, {path: stamp for path, stamp in stamps.items() if path not in owned}])


def _part_stamps(common: str, stamps: dict[str, str], parts: list[list[Segment]]) -> list[str]:
    """Returns a hash for each part, which changes when a file that the part depends on does."""
    part_stamps = []
    for part in parts:
        paths = [path for segment in part for path in segment.episode.files]
        part_stamps.append(digest([common, [stamps.get(path) for path in paths]]))
    return part_stamps


def settings_digest(settings: SourceSettings) -> str:
    """Returns a hash of a source's `settings`. A stored source with the same hash need not be opened again."""
    unset = {key for key in (*OPTIONAL_READING, "trust_values") if not getattr(settings, key)}
    unset |= {key for key, default in WINDOW_DEFAULTS.items() if getattr(settings, key) == default}
    # The reader may be given as `module:Name`, and shards never record code.
    return digest(settings.model_dump(exclude={"reader", "robot", *unset}))


def _check_text(texts: Iterable[str], url: str) -> None:
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{url}: the name or instruction {error.object!a:.200} is not UTF-8; change it") from None


def _check_length(episode: SourceEpisode) -> SourceEpisode:
    if episode.problem or 0 < episode.length <= MAX_FRAMES:
        return episode
    return episode._replace(length=0, problem=f"it has {episode.length:,} frames; an episode has 1 to {MAX_FRAMES:,}")


def _cut(episodes: Sequence[SourceEpisode], stride: int, part_windows: int, divisible: bool) -> list[list[Segment]]:
    parts: list[list[Segment]] = []
    room = 0
    for episode in episodes:
        length = max(1, episode.length)
        step = part_windows * stride if divisible else length
        for start in range(0, length, step):
            stop = min(length, start + step)
            windows = len(range(start, stop, stride))
            if windows > room:
                parts.append([])
                room = part_windows
            parts[-1].append(Segment(episode, start, stop))
            room -= windows
    return parts


def _hash(items: Iterable[object]) -> str:
    """Hashes `items` one by one, since there may be a million."""
    total = hashlib.sha256()
    for item in items:
        total.update(json.dumps(item).encode())
    return total.hexdigest()
