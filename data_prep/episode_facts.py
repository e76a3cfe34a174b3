"""Works out the facts about an episode that the index records."""

import hashlib
import re

import numpy as np

from wamkit.data_prep.motion import find_motion
from wamkit.data_prep.shards.facts import EpisodeFacts
from wamkit.data_prep.shards.layout import digest
from wamkit.data_prep.sources.episodes import EpisodeRows
from wamkit.data_prep.sources.health import Profile

_OUTCOME = re.compile("reward|success", re.IGNORECASE)


def measure_episode(rows: EpisodeRows, profiles: dict[str, Profile], video: str) -> EpisodeFacts:
    """Returns the facts of the episode with those `rows` and that `video` hash. `profiles` are its source's."""
    start, stop = find_motion(rows, profiles)
    flags = {name: _is_ever_set(name, np.asarray(values)) for name, values in rows.flags.items()}
    values = b"".join(array.tobytes() for array in (rows.actions, rows.states) if array is not None)
    values_hash = hashlib.sha256(values).hexdigest()[:16] if values else ""
    return EpisodeFacts(start, stop, flags, video, values_hash, digest(list(rows.instructions)))


def _is_ever_set(name: str, values: np.ndarray) -> bool | None:
    """Returns whether the column `name` is ever positive, or None if it is neither an outcome nor 0 or 1."""
    is_binary = ((values == 0) | (values == 1) | np.isnan(values)).all()
    return bool((values > 0).any()) if is_binary or _OUTCOME.search(name) else None
