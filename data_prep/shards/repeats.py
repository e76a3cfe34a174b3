"""Finds episodes that a shard set would hold twice: training would overweight them, and validate on their twins."""

import posixpath
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import safetensors.torch

from wamkit.configs.data import LoaderSettings
from wamkit.data_prep.shards.fetch import Fetcher
from wamkit.data_prep.shards.layout import StoredSource
from wamkit.data_prep.shards.reader import SourceIndex

SAME_LATENTS = 0.02  # relative; another GPU or batch size changes a latent's last bits
MOST_COMPARED = 4  # earlier episodes with the same rows, which a simulator may have rendered in many scenes


class _Episode(NamedTuple):
    table: SourceIndex
    row: int

    @property
    def name(self) -> str:
        return str(self.table.lists["episodes"][self.row])

    @property
    def window_rows(self) -> slice:
        first = int(self.table.first_windows[self.row])
        return slice(first, first + int(self.table.episodes["windows"][self.row]))


class Repeat(NamedTuple):
    number: int
    name: str
    first_source: StoredSource
    first_name: str


def find_repeats(url: str, earlier: Sequence[StoredSource], new: StoredSource) -> list[Repeat]:
    """The episodes of `new` that have the rows and pictures of one before them, there or in an `earlier` source."""
    seen: dict[Hashable, list[_Episode]] = defaultdict(list)
    repeats = []
    with closing(Fetcher(url, LoaderSettings(workers=0))) as fetcher:
        for stored in [*earlier, new]:
            if stored.source.action_dim != new.source.action_dim:
                continue
            index = SourceIndex(fetcher, stored)
            for episode in (_Episode(index, row) for row in range(stored.episodes)):
                keys = list(_keys(episode))
                alike = (other for key in keys for other in seen[key][:MOST_COMPARED] if stored is new)
                if first := next((other for other in alike if _same_windows(fetcher, episode, other)), None):
                    number = int(index.episodes["number"][episode.row])
                    repeats.append(Repeat(number, episode.name, first.table.stored, first.name))
                for key in keys:
                    seen[key].append(episode)
    return repeats


def _keys(episode: _Episode) -> Iterator[Hashable]:
    """A copy shares at least one of these, and few other episodes do."""
    record = episode.table.episodes[episode.row]
    frames = int(record["frames"])
    if episode.table.source.action_dim:
        # A mean's last bits depend on how the episode was cut into parts.
        yield frames, *(record["action"][name].astype(np.float32).tobytes() for name in ("min", "max", "mean"))
    else:
        yield frames, int(episode.table.windows["crc"][episode.window_rows.start])
        yield frames, posixpath.basename(episode.name)


def _same_windows(fetcher: Fetcher, a: _Episode, b: _Episode) -> bool:
    """In the first, middle and last of the windows that both have, whose strides may differ."""
    a_frames, b_frames = (episode.table.windows["frame"][episode.window_rows] for episode in (a, b))
    common, *positions = np.intersect1d(a_frames, b_frames, return_indices=True)
    for pick in {0, len(common) // 2, len(common) - 1}:
        spans = [
            e.table.span("windows", e.window_rows.start + at[pick]) for e, at in zip((a, b), positions, strict=True)
        ]
        if spans[0].crc == spans[1].crc:
            continue
        one, other = (safetensors.torch.load(fetcher.read(span)) for span in spans)
        if "actions" in one and not one["actions"].equal(other["actions"]):
            return False
        first, second = one["latents"].float(), other["latents"].float()
        if (first - second).norm() > SAME_LATENTS * first.norm():
            return False
    return True
