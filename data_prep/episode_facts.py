"""Works out the facts about an episode that the index records."""

import logging
import re
from collections.abc import Iterable
from contextlib import closing

import numpy as np

from wamkit.configs.errors import UserError
from wamkit.data_prep.motion import find_motion
from wamkit.data_prep.shards.facts import EpisodeFacts, write_facts
from wamkit.data_prep.shards.layout import digest
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.data_prep.shards.staging import StagingArea
from wamkit.data_prep.sources import FoundSource, SourceReader
from wamkit.data_prep.sources.episodes import BrokenEpisode, EpisodeRows, SourceEpisode, clear_tracebacks, hash_bytes
from wamkit.data_prep.sources.health import Profile, profile_values

log = logging.getLogger(__name__)

_OUTCOME = re.compile("reward|success", re.IGNORECASE)


def measure_episode(rows: EpisodeRows, profiles: dict[str, Profile], video: str) -> EpisodeFacts:
    """Returns the facts of the episode with those `rows` and that `video` hash. `profiles` are its source's."""
    start, stop = find_motion(rows, profiles)
    flags = {name: _is_ever_set(name, np.asarray(values)) for name, values in rows.flags.items()}
    values = [array.tobytes() for array in (rows.actions, rows.states) if array is not None]
    values_hash = hash_bytes(values)[:16] if values else ""
    return EpisodeFacts(start, stop, flags, video, values_hash, digest(list(rows.instructions)))


def hash_video(reader: SourceReader, episode: SourceEpisode, cameras: Iterable[str]) -> str:
    """Returns a hash of what `cameras` show in `episode`, or "" if they are damaged, which decoding then reports."""
    try:
        return digest([episode.length, *(str(reader.video_hash(camera, episode)) for camera in cameras)])
    except BrokenEpisode as error:
        clear_tracebacks(error)
        return ""


def add_facts(out: str, index: SourceIndex, dataset: FoundSource, fps: float) -> None:
    """Adds the facts of the stored source `index` to the shards `out`, at that `fps`, from its unchanged `dataset`."""
    log.info("recording the motion, flags and hashes of the episodes of %s", dataset.name)
    reader = dataset.open()
    reader.orders = index.source.details.get("orders", {})
    cameras = list(filter(None, index.source.details["reading"]["cameras"]))
    episodes = {episode.number: episode for episode in reader.checked_episodes(cameras, fps)}
    profiles = profile_values(reader, list(episodes.values()))
    facts = {}
    for number, frames in index.episodes[["number", "frames"]].tolist():
        episode = episodes.get(number)
        if episode is None or episode.problem:
            raise UserError(f"episode {number} can no longer be read")
        # An earlier release cut some episodes to another length, and their windows are not today's.
        video = hash_video(reader, episode, cameras) if episode.length == frames else ""
        facts[number] = measure_episode(reader.checked_rows(episode), profiles, video)
    with closing(StagingArea(out, index.key)) as stage:
        write_facts(stage, index.source, facts)


def _is_ever_set(name: str, values: np.ndarray) -> bool | None:
    """Returns whether the column `name` is ever positive, or None if it is neither an outcome nor 0 or 1."""
    is_binary = ((values == 0) | (values == 1) | np.isnan(values)).all()
    return bool((values > 0).any()) if is_binary or _OUTCOME.search(name) else None
