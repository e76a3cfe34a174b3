"""How Fast-WAM's and Simple-WAM's code treats data: the weighting of its statistics, and its few-shot draws."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from wamkit.configs.spec import HORIZON
from wamkit.data_prep.shards import ShardSet

# Its LIBERO draw is seeded by each suite's place in this list, and by its path.
LIBERO_SUITES = [f"libero_{suite}_no_noops_lerobot" for suite in ("spatial", "object", "goal", "10")]
LIBERO_FOLDER = "data/libero_mujoco3.3.2"


def released_draw(seed: int, source: str, task: str, is_block: bool, size: int, count: int) -> list[int]:
    """The places, among a task's `size` episodes in order, of its `count` few-shot demos."""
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
    """The `mean` and `std` of the action or state, with equal weight for each `chosen` episode, whatever its length."""
    found: list[np.ndarray] = []
    with ThreadPoolExecutor(threads) as pool:
        for source, (index, mask) in enumerate(zip(shards.indexes, chosen, strict=True)):
            if index.episodes[part]["mean"].size:
                episodes = np.flatnonzero(mask & (index.episodes[part]["count"] > 0))
                index.table("windows")  # Fetched once, rather than by each thread.
                found += pool.map(partial(_episode_moments, shards, source, part), episodes)
    if not found:
        return {}
    means, variances = np.stack(found, 1)
    mean = means.mean(0)
    return {"mean": tuple(mean.tolist()), "std": tuple(np.sqrt((variances + (means - mean) ** 2).mean(0)).tolist())}


def _episode_moments(shards: ShardSet, source: int, part: str, episode: int) -> np.ndarray:
    """The mean and the variance [2, size] over all steps of all of the episode's chunks, padding included."""
    index = shards.indexes[source]
    row = index.episodes[episode]
    frames, mean, squares = row[part]["count"], row[part]["mean"], row[part]["m2"]
    sums = np.zeros((1, len(mean)))  # of the distances from `mean`, for each step of a chunk
    if part == "action":
        # Step j of all chunks holds the episode without its first j actions, and with its last one j more times.
        start = int(index.first_windows[episode])
        first, last = (shards.window(source, at)["actions"].numpy() for at in (start, start + row["windows"] - 1))
        dropped, repeated = first[: HORIZON - 1] - mean, last[-1] - mean
        sums = np.vstack([sums, np.cumsum(repeated - dropped, 0)])
        squares = squares + np.vstack([sums[:1], np.cumsum(repeated**2 - dropped**2, 0)])
    variances = np.maximum(squares - sums**2 / frames, 0) / max(frames - 1, 1)
    return np.stack([mean + sums.mean(0) / frames, variances.mean(0) + np.var(sums / frames, 0)])
