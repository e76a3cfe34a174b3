"""Keeps the validation episodes of a robot the same from day to day, while its sources gain and lose episodes.

A run that starts from yesterday's model must not be validated on what that model was trained on.
"""

import hashlib
import logging
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wamkit.configs.data import DataSettings
from wamkit.data_prep.shards import ShardManifest, ShardSet
from wamkit.data_prep.shards.layout import read_version
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.pipeline.data.robots import RobotShards
from wamkit.pipeline.data.splits import Role, assign_roles

log = logging.getLogger(__name__)


def lasting_validation(robot: RobotShards, settings: DataSettings, seed: int, video_alone: bool) -> list[np.ndarray]:
    """Returns a mask of each source's validation episodes, or an empty list if no source of `robot` has ever changed.

    An episode that was there before the first change keeps the side that it had then. Each later one is drawn by
    itself, so that no other episode can move it. The arguments are those of `assign_roles`.
    """
    if not settings.validation_share or not any(_has_changed(shards.manifest) for shards in robot.sets):
        return []
    earlier = [index for shards in robot.sets for index in _before_changes(shards)]
    roles = assign_roles(earlier, settings.model_copy(update={"demos_per_task": None}), seed, video_alone=video_alone)
    was_held_out = {
        identity: role == Role.VALIDATION
        for index, source_roles in zip(earlier, roles, strict=True)
        for identity, role in zip(episode_identities(index), source_roles.tolist(), strict=True)
    }

    def is_held_out(identity: bytes) -> bool:
        draw = int.from_bytes(hashlib.sha256(f"{seed} ".encode() + identity).digest()[:8]) / 2**64
        return bool(was_held_out.get(identity, draw < settings.validation_share))

    return [np.array([is_held_out(identity) for identity in episode_identities(index)]) for index in robot.indexes]


def warn_of_renumbered(shards: ShardSet, excluded: Mapping[str, Sequence[int]]) -> None:
    """Warns if a number in `data.exclude_episodes` meant another demo before the last change of its source."""
    for index in shards.indexes:
        name = index.source.name
        if not (excluded.get(name) and index.source.earlier_keys):
            continue
        today = dict(zip(episode_identities(index), index.episodes["number"].tolist(), strict=True))
        earlier = _previous_index(shards, index)
        for identity, number in zip(episode_identities(earlier), earlier.episodes["number"].tolist(), strict=True):
            if number in excluded[name] and today.get(identity, number) not in excluded[name]:
                log.warning(
                    "data.exclude_episodes: %s was renumbered, and what was episode %d is now %d, which is not left "
                    "out. The setting takes today's numbers.",
                    *(name, number, today[identity]),
                )


def _previous_index(shards: ShardSet, index: SourceIndex) -> SourceIndex:
    """Returns the index that a changed source had before its last change."""
    manifests = (read_version(shards.url, version) for version in range(shards.manifest.version - 1, 0, -1))
    sources = (stored for manifest in manifests for stored in manifest.sources)
    return SourceIndex(shards.fetcher, next(old for old in sources if old.source.key in index.source.earlier_keys))


def _has_changed(manifest: ShardManifest) -> bool:
    return any(stored.source.earlier_keys for stored in manifest.sources)


def _before_changes(shards: ShardSet) -> list[SourceIndex]:
    """Returns the indexes of the last version of `shards` in which no source had changed."""
    if not _has_changed(shards.manifest):
        return shards.indexes
    versions = range(1, shards.manifest.version)
    unchanged = bisect_left(versions, True, key=lambda version: _has_changed(read_version(shards.url, version)))
    return [SourceIndex(shards.fetcher, stored) for stored in read_version(shards.url, unchanged).sources]


def episode_identities(index: SourceIndex) -> Iterator[bytes]:
    """Yields what tells each episode of `index` from others. For a demo, that is its values and not its number."""
    for row, episode in enumerate(index.episodes):
        # A mean's last bits depend on how the episode was cut into parts.
        figures = [episode[part][name] for part in ("action", "state") for name in ("min", "max", "mean")]
        values = np.concatenate(figures).astype("<f4").tobytes()
        name = b"" if values else f"{index.source.name} {index.lists['episodes'][row]}".encode()
        yield f"{episode['frames']} ".encode() + values + name
