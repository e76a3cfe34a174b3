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
MAX_COMPARED = 4  # earlier episodes with the same rows, which a simulator may have rendered in many scenes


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

    @property
    def clean_rows(self) -> np.ndarray:
        """The rows of its windows that are not augmented. Only those are the same in a copy of the episode."""
        source = self.table.source
        return np.arange(self.window_rows.start, self.window_rows.stop, source.copies * source.clean_every)

    @property
    def frames(self) -> np.ndarray:
        return self.table.windows["frame"][self.clean_rows]


class Repeat(NamedTuple):
    """An episode that repeats another, and where that other one is."""

    number: int
    name: str
    first_source: StoredSource
    first_name: str


def find_repeats(url: str, earlier: Sequence[StoredSource], new: StoredSource) -> list[Repeat]:
    """Returns the episodes of `new` whose actions and pictures are already in it, or in an `earlier` source."""
    seen: dict[Hashable, list[_Episode]] = defaultdict(list)
    repeats = []
    with closing(Fetcher(url, LoaderSettings(workers=0))) as fetcher:
        for stored in [*earlier, new]:
            if stored.source.action_dim != new.source.action_dim:
                continue
            index = SourceIndex(fetcher, stored)
            for row in range(stored.episodes):
                episode = _Episode(index, row)
                keys = list(_keys(episode))
                if stored is new:
                    candidates = [other for key in keys for other in seen[key][:MAX_COMPARED]]
                    first = next((other for other in candidates if _same_windows(fetcher, episode, other)), None)
                    if first:
                        number = int(index.episodes["number"][row])
                        repeats.append(Repeat(number, episode.name, first.table.stored, first.name))
                for key in keys:
                    seen[key].append(episode)
    return repeats


def _keys(episode: _Episode) -> Iterator[Hashable]:
    """Yields keys such that a copy of `episode` shares at least one, and few other episodes do."""
    record = episode.table.episodes[episode.row]
    frames = int(record["frames"])
    if episode.table.source.action_dim:
        # A mean's last bits depend on how the episode was cut into parts.
        yield frames, *(record["action"][name].astype(np.float32).tobytes() for name in ("min", "max", "mean"))
    else:
        yield frames, int(episode.table.windows["crc"][episode.window_rows.start])
        yield frames, posixpath.basename(episode.name)


def _same_windows(fetcher: Fetcher, a: _Episode, b: _Episode) -> bool:
    """Compares the first, middle and last of the windows that both episodes have. Their strides may differ."""
    common, a_positions, b_positions = np.intersect1d(a.frames, b.frames, return_indices=True)
    for pick in {0, len(common) // 2, len(common) - 1}:
        a_span = a.table.span("windows", a.clean_rows[a_positions[pick]])
        b_span = b.table.span("windows", b.clean_rows[b_positions[pick]])
        if a_span.crc == b_span.crc:
            continue
        one = safetensors.torch.load(fetcher.read(a_span))
        other = safetensors.torch.load(fetcher.read(b_span))
        if "actions" in one and not one["actions"].equal(other["actions"]):
            return False
        first = one["latents"].float()
        second = other["latents"].float()
        if (first - second).norm() > SAME_LATENTS * first.norm():
            return False
    return True
