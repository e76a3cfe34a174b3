"""Turns episodes into the pools that an epoch draws from, and gives video its share."""

import numpy as np

from wamkit.configs.errors import UserError
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.pipeline.data.order import EpisodePool

MAX_VIDEO_SHARE = 0.5


def make_pool(
    source: int, index: SourceIndex, chosen: np.ndarray, spans: np.ndarray, has_actions: bool, clean: bool
) -> EpisodePool:
    """Returns a pool in which each window comes once an epoch.

    Args:
        source: The source's position in the run.
        index: The source's index.
        chosen: A mask of the episodes to take.
        spans: For each episode [episodes, 2], its first window to take and the one after its last.
        has_actions: Whether the run may use the actions.
        clean: Whether to take only the windows that are not augmented.
    """
    every = index.source.clean_every if clean else 1
    step = every * index.source.copies
    starts, stops = -(-spans[chosen].T // every)
    starts = np.minimum(starts, stops - 1)  # A short span may lie between two clean windows.
    offsets = np.concatenate([[0], np.cumsum(stops - starts)])
    first_rows = index.first_windows[chosen] + starts * step
    copies = 1 if clean else index.source.copies
    return EpisodePool(source, has_actions, first_rows, offsets, int(offsets[-1]), step, copies)


def weighted(pool: EpisodePool, weight: float) -> EpisodePool:
    """Returns `pool` with each window coming `weight` times an epoch."""
    return pool._replace(quota=max(1, round(pool.windows * weight)))


def count_samples(pools: list[EpisodePool]) -> int:
    """Returns how many samples `pools` give in an epoch."""
    return sum(pool.quota for pool in pools)


def mix_video(video: list[EpisodePool], demo_samples: int, share: float | None) -> list[EpisodePool]:
    """Returns the `video` pools, thinned or repeated so that they make up `share` of an epoch's samples."""
    video_samples = count_samples(video)
    if share is None:
        if video_samples <= MAX_VIDEO_SHARE * (video_samples + demo_samples):
            return video
        share = MAX_VIDEO_SHARE  # Hours of video must not drown the demos.
    if not share:
        return []
    if not video:
        raise UserError(f"data.video_share={share}, but there is no video without actions; prepare some, or unset it")
    wanted = demo_samples * share / (1 - share)
    return [pool._replace(quota=max(1, round(wanted * pool.quota / video_samples))) for pool in video]
