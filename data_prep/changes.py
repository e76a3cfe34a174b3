"""Compares a source with its stored version: whether it is the same dataset at all, and what has changed."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing

import numpy as np

from wamkit.configs.data import LoaderSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.data_prep.episode_facts import hash_video
from wamkit.data_prep.parts import SourcePlan
from wamkit.data_prep.reuse import EarlierVersion
from wamkit.data_prep.shards.facts import EpisodeFacts, has_facts
from wamkit.data_prep.shards.fetch import Fetcher
from wamkit.data_prep.shards.layout import StoredSource
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.data_prep.sources.episodes import BrokenEpisode, SourceEpisode, clear_tracebacks

log = logging.getLogger(__name__)

Named = tuple[str, EpisodeFacts]  # an episode's name, and its facts
# Episodes of two versions are paired by the first of these that they share.
_IDENTITIES: tuple[Callable[[str, EpisodeFacts], Hashable], ...] = (
    lambda name, facts: (name, facts.video, facts.values),
    lambda _, facts: facts.video and (facts.video, facts.values),
    lambda _, facts: facts.video,
    lambda name, facts: facts.values and (name, facts.values),
    lambda _, facts: facts.values,
)


def check_same_dataset(plan: SourcePlan, stored: StoredSource, out: str) -> None:
    """Refuses the source of `plan` unless it can take the place of `stored`, which has its name in `out`."""
    name = plan.source.name
    sizes = [(source.action_dim, source.state_dim) for source in (stored.source, plan.source)]
    with closing(EarlierVersion(out, stored, plan.source)) as earlier:
        if sizes[0] != sizes[1] or not _shares_an_episode(plan, earlier):
            raise UserError(
                f"{plan.url} has no episode in common with {name} in {out}, so it is taken for another dataset of "
                f"that name. Add it under another name, with prepare.sources={{{name}: {{name: NAME}}}}, or prepare "
                "it into a new folder (with `make train`, use a new run.dir)"
            )
        if not earlier.has_facts:
            log.warning("%s has changed, and %s has no hashes of its episodes: all are encoded again", name, out)


def _shares_an_episode(plan: SourcePlan, earlier: EarlierVersion) -> bool:
    """Returns whether any episode has the actions or the video of a stored one. It reads only until it finds one."""
    table = earlier.index.episodes
    lengths = set(table["frames"].tolist())
    firsts = (segment.episode for part in plan.parts for segment in part if segment.start == 0)
    episodes = [episode for episode in firsts if episode.length in lengths and not episode.problem]
    if plan.source.action_dim:
        # LeRobot compresses a shared video again when it removes an episode from it, so the video may all differ.
        stored = {_signature(row["frames"], row["action"]["min"], row["action"]["max"]) for row in table}
        if any(_action_signature(plan, episode) in stored for episode in episodes):
            return True
    if not earlier.has_facts:
        names = set() if plan.source.action_dim else set(earlier.index.lists["episodes"])
        return any(episode.name in names for episode in episodes)
    videos = {facts.video for facts in earlier.index.facts} - {""}
    return any(hash_video(plan.reader, episode, plan.cameras.values()) in videos for episode in episodes)


def _signature(frames: int, low: np.ndarray, high: np.ndarray) -> Hashable:
    return int(frames), *low.tolist(), *high.tolist()


def _action_signature(plan: SourcePlan, episode: SourceEpisode) -> Hashable:
    try:
        actions = plan.reader.checked_rows(episode).actions
    except BrokenEpisode as error:
        clear_tracebacks(error)  # It is reported when the episode is prepared.
        return None
    assert actions is not None
    return _signature(episode.length, actions.min(0), actions.max(0))


def change_lines(out: str, old: StoredSource, new: StoredSource) -> Iterator[str]:
    """Yields lines that say which episodes differ between the `old` and the `new` version of a source in `out`."""
    if not (has_facts(out, old.source) and has_facts(out, new.source)):
        yield f"  it had {old.episodes:,} episodes, without hashes to recognise them by, so all were encoded again"
        return
    with closing(Fetcher(out, LoaderSettings(workers=0))) as fetcher:
        indexes = [SourceIndex(fetcher, stored) for stored in (old, new)]
        removed, added = (list(zip(index.lists["episodes"], index.facts, strict=True)) for index in indexes)
    pairs: list[tuple[Named, Named]] = []
    for identity in _IDENTITIES:
        removed, added = _pair(removed, added, identity, pairs)

    def differing(*fields: str) -> list[str]:
        return [name for (_, a), (name, b) in pairs if any(getattr(a, key) != getattr(b, key) for key in fields)]

    changes = {
        "added": [name for name, _ in added],
        "removed": [name for name, _ in removed],
        "with other video": differing("video"),
        "with other values": differing("values", "flags"),
        "with other instructions": differing("instructions"),
        "renamed or renumbered": [f"{before} → {now}" for (before, _), (now, _) in pairs if before != now],
    }
    for what, names in changes.items():
        if names:
            yield f"  episodes {what}: {len(names):,} ({format_list(names, 3)})"
    if not any(changes.values()):
        yield "  its files have changed, but none of its episodes has"


def _pair(
    old: list[Named], new: list[Named], identity: Callable[..., Hashable], pairs: list[tuple[Named, Named]]
) -> tuple[list[Named], list[Named]]:
    """Appends to `pairs` the episodes of `old` and `new` that have one `identity`, and returns the rest of both."""
    waiting = defaultdict(list)
    for episode in old:
        waiting[identity(*episode)].append(episode)
    unpaired = []
    for episode in new:
        key = identity(*episode)
        if key and waiting[key]:
            pairs.append((waiting[key].pop(0), episode))
        else:
            unpaired.append(episode)
    return [episode for episodes in waiting.values() for episode in episodes], unpaired
