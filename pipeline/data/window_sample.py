"""A sample of a robot's stored windows, for the statistics that the shards' index cannot give."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from torch import Tensor

from wamkit.data_prep.shards import ShardSet

MOST_WINDOWS = 1024  # for one robot
FEWEST_WINDOWS = 128
SHARED_WINDOWS = 4096  # The robots of a run divide these among them, down to FEWEST_WINDOWS each.
SEED = 0  # It is not the run's, so that runs on the same episodes normalise alike.


class WindowSample(NamedTuple):
    """The actions and states of N windows, in the robot's units. What a window lacks is NaN."""

    actions: np.ndarray  # [N, K, A]; also NaN past an episode's end
    states: np.ndarray  # [N, S]


def sample_size(robots: int) -> int:
    """Returns the most windows that a sample takes of one robot, in a run of that many `robots`."""
    return max(FEWEST_WINDOWS, min(MOST_WINDOWS, SHARED_WINDOWS // robots))


def sample_windows(shards: ShardSet, chosen: Sequence[np.ndarray], size: int, threads: int) -> WindowSample:
    """Reads a random sample of windows, which is the same at every call.

    Args:
        shards: One robot's shards.
        chosen: For each source, a mask of the episodes to draw from.
        size: The most windows to read. If there are no more than that, all are read.
        threads: How many to read at once.
    """
    inputs = shards.manifest.inputs
    places = _draw_rows(shards, chosen, size)
    sample = WindowSample(
        np.full((len(places), inputs.horizon, inputs.action_dim), np.nan),
        np.full((len(places), inputs.state_dim), np.nan),
    )

    def read(place: tuple[int, int]) -> dict[str, Tensor]:
        # Copies let go of the latents, which are a hundred times as large.
        return {name: tensor.clone() for name, tensor in shards.window(*place).items() if name != "latents"}

    for source in {source for source, _ in places}:
        shards.indexes[source].table("windows")  # This fetches the table once, and not in each thread.
    with ThreadPoolExecutor(threads) as pool:
        for number, window in enumerate(pool.map(read, places)):
            if "actions" in window:
                sample.actions[number] = window["actions"].masked_fill(window["action_is_pad"][:, None], np.nan)
            if "state" in window:
                sample.states[number] = window["state"]
    return sample


def _draw_rows(shards: ShardSet, chosen: Sequence[np.ndarray], size: int) -> list[tuple[int, int]]:
    """Returns the source and the row of each drawn window. A window's augmented copies count as one window."""
    tables = []
    for source, (index, mask) in enumerate(zip(shards.indexes, chosen, strict=True)):
        copies = index.source.copies
        columns = np.broadcast_arrays(source, copies, index.first_windows, index.episodes["windows"] // copies)
        tables.append(np.stack(columns)[:, mask])
    sources, steps, first_rows, counts = np.concatenate(tables, 1)
    total = int(counts.sum())
    drawn = np.sort(np.random.default_rng(SEED).choice(total, min(size, total), replace=False))
    starts = np.cumsum(counts) - counts
    episodes = np.searchsorted(starts, drawn, side="right") - 1
    rows = first_rows[episodes] + (drawn - starts[episodes]) * steps[episodes]
    return list(zip(sources[episodes].tolist(), rows.tolist(), strict=True))
