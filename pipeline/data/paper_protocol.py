"""How Fast-WAM's and Simple-WAM's code treats data: the weighting of its statistics, and its few-shot draws."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from wamkit.data_prep.shards import ShardSet

# Simple-WAM's few-shot draw for LIBERO is seeded by each suite's place in this list, and by its path.
LIBERO_SUITES = [f"libero_{suite}_no_noops_lerobot" for suite in ("spatial", "object", "goal", "10")]
LIBERO_FOLDER = "data/libero_mujoco3.3.2"


def released_draw(seed: int, source: str, task: str, is_block: bool, size: int, count: int) -> list[int]:
    """Draws one task's few-shot demos as Simple-WAM's code does.

    Args:
        seed: The seed of the split.
        source: The name of the task's source.
        task: The task's name.
        is_block: Whether the task is a numbered block of episodes, as in RoboTwin.
        size: The number of the task's episodes.
        count: How many of them to draw.

    Returns:
        The positions of the drawn demos among the task's episodes.
    """
    if is_block:
        seed += int(task)
    else:
        suite = LIBERO_SUITES.index(source) if source in LIBERO_SUITES else 0
        digest = hashlib.sha1(f"{seed}:{suite}:{LIBERO_FOLDER}/{source}:{task}".encode()).digest()
        seed = int.from_bytes(digest[:4], "little")
    return np.random.default_rng(seed).choice(size, min(count, size), replace=False).tolist()


def released_moments(
    shards: ShardSet, chosen: Sequence[np.ndarray], part: str, threads: int
) -> dict[str, tuple[float, ...]]:
    """Computes a mean and a spread as the released statistics files do, where every episode has the same weight.

    Args:
        shards: The shard set.
        chosen: For each source, a mask of the episodes to count.
        part: "action" or "state".
        threads: How many episodes to read at once.

    Returns:
        The `mean` and the `std` of each value, or an empty dict if no episode has that part.
    """
    episode_moments: list[np.ndarray] = []
    with ThreadPoolExecutor(threads) as pool:
        for source, (index, mask) in enumerate(zip(shards.indexes, chosen, strict=True)):
            if index.episodes[part]["mean"].size:
                episodes = np.flatnonzero(mask & (index.episodes[part]["count"] > 0))
                index.table("windows")  # This fetches the table once, and not in each thread.
                episode_moments += pool.map(partial(_episode_moments, shards, source, part), episodes)
    if not episode_moments:
        return {}
    means, variances = np.stack(episode_moments, 1)
    mean = means.mean(0)
    std = np.sqrt((variances + (means - mean) ** 2).mean(0))
    return {"mean": tuple(mean.tolist()), "std": tuple(std.tolist())}


def _episode_moments(shards: ShardSet, source: int, part: str, episode: int) -> np.ndarray:
    """Returns the mean and the variance [2, size] over all steps of all of an episode's chunks, padding included."""
    index = shards.indexes[source]
    row = index.episodes[episode]
    frames = row[part]["count"]
    mean = row[part]["mean"]
    # For each step of a chunk, these are the sums of the distances from `mean`, and of their squares.
    sums = np.zeros((1, len(mean)))
    squares = row[part]["m2"]
    if part == "action":
        # Step j of all chunks holds the episode without its first j actions, and with its last one j more times.
        start = int(index.first_windows[episode])
        first, last = (shards.window(source, at)["actions"].numpy() for at in (start, start + row["windows"] - 1))
        dropped = first[: shards.manifest.inputs.horizon - 1] - mean
        repeated = last[-1] - mean
        sums = np.vstack([sums, np.cumsum(repeated - dropped, 0)])
        squares = squares + np.vstack([sums[:1], np.cumsum(repeated**2 - dropped**2, 0)])
    variances = np.maximum(squares - sums**2 / frames, 0) / max(frames - 1, 1)
    return np.stack([mean + sums.mean(0) / frames, variances.mean(0) + np.var(sums / frames, 0)])
