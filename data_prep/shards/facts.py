"""Facts about a source's episodes: when the robot moves, its success flags, and hashes of its content.

They lie in a file of their own, which the manifest does not list. So they can be added to shards that were made
without them, and no version changes.
"""

from collections.abc import Mapping
from typing import NamedTuple

from wamkit.configs.errors import CorruptFile, UserError
from wamkit.configs.system import storage
from wamkit.data_prep.shards.layout import FORMAT_VERSION, Source, digest, index_path
from wamkit.data_prep.shards.staging import StagingArea

FACTS = "facts.json"
_REMEDY = "run the same `wam prepare` again (without --cluster), which adds them and encodes nothing"


class EpisodeFacts(NamedTuple):
    """What is recorded about one episode, apart from its counts and statistics."""

    start: int  # the first frame at which the robot moves
    stop: int  # one past the last
    flags: Mapping[str, bool | None] = {}  # whether each scalar column is ever positive; None if it is no flag
    # These are hashes of its content. `video` is empty if its windows must not be used again.
    video: str = ""
    values: str = ""
    instructions: str = ""


def _location(url: str, source: Source) -> str:
    return storage.join(url, index_path(source.key, FACTS))


def has_facts(url: str, source: Source) -> bool:
    """Returns whether the shard set at `url` has the facts of `source`."""
    return storage.exists(_location(url, source))


def write_facts(stage: StagingArea, source: Source, facts: Mapping[int, EpisodeFacts]) -> None:
    """Publishes the `facts` of the episodes of `source`, by number."""
    episodes = [{"number": number, **entry._asdict()} for number, entry in facts.items()]
    stage.publish_manifest(index_path(source.key, FACTS), "facts", {"hash": digest(episodes), "episodes": episodes})


def read_facts(url: str, source: Source) -> dict[int, EpisodeFacts]:
    """Returns the facts of each episode of `source` at `url`, by number. Raises `UserError` if there are none."""
    if not has_facts(url, source):
        raise UserError(f"{url} has no record of the motion and the flags of the episodes of {source.name}; {_REMEDY}")
    location = _location(url, source)
    try:
        content = storage.read_manifest(location, "facts", FORMAT_VERSION)
    except CorruptFile:
        content = {}
    if content.get("hash") != digest(content.get("episodes")):
        raise UserError(f"{location} is damaged; remove these facts about episodes, and {_REMEDY}")
    return {entry.pop("number"): EpisodeFacts(**entry) for entry in content["episodes"]}
