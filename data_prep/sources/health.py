"""Finds what a failing sensor leaves in an episode: values far from all others, and cameras that show nothing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from wamkit.configs.base import Frozen
from wamkit.configs.spec import MIN_RANGE
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.episodes import KINDS, BrokenEpisode, EpisodeRows, Frames, SourceEpisode, clear_tracebacks

SAMPLED_EPISODES = 32
LEAST_RANGE = 0.01  # so that a joint at rest is not measured against its own noise
OUTLIER, GLITCH = 100, 1000  # empty gaps, in ranges of all nearer values: the first is named, the second is broken
WIDE_RANGE = 1  # A value that usually moves this far has no such leaps, so a tenth of those gaps will do.
BLACK = 16  # of 255
CODEC_NOISE = 3
LEAST_DEAD_FRAMES = 8


class Profile(Frozen):
    """What is usual for a source's action or state, from a sample of its episodes."""

    names: tuple[str, ...] = ()
    # Without the highest and lowest 1% of frames. Empty if no episode could be read.
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    # By position, the two levels of each value that only switches between them, as a gripper command does.
    levels: dict[int, tuple[float, float]] = {}  # noqa: RUF012 (pydantic copies it)


def spread_out(episodes: Sequence[SourceEpisode], count: int) -> list[SourceEpisode]:
    """Up to `count` of the episodes that have no known problem, evenly spaced."""
    usable = [episode for episode in episodes if episode.length and not episode.problem]
    return usable[:: max(1, -(-len(usable) // count))]


def profile_values(reader: SourceReader, episodes: Sequence[SourceEpisode]) -> dict[str, Profile]:
    """A profile of the `action` and one of the `state`."""
    sample = []
    for episode in spread_out(episodes, SAMPLED_EPISODES) if reader.action_dim or reader.state_dim else ():
        try:
            sample.append(reader.checked_rows(episode))
        except BrokenEpisode as error:
            clear_tracebacks(error)  # it is reported when the episode is prepared
    return {kind: _profile(reader.names(kind), (rows.values(kind) for rows in sample)) for kind in KINDS}


def _profile(names: tuple[str, ...], sample: Iterable[np.ndarray | None]) -> Profile:
    episodes = [values for values in sample if values is not None]
    if not episodes:
        return Profile(names=names)
    ordered = np.sort(np.concatenate(episodes), axis=0)
    trim = min(max(3, len(ordered) // 100), (len(ordered) - 1) // 4)
    switches = np.any([(values != values[0]).any(0) for values in episodes], axis=0)
    two_levels = ((ordered == ordered[0]) | (ordered == ordered[-1])).all(0)
    levels = {i: (ordered[0, i].item(), ordered[-1, i].item()) for i in np.flatnonzero(switches & two_levels).tolist()}
    return Profile(names=names, low=ordered[trim].tolist(), high=ordered[-1 - trim].tolist(), levels=levels)


def check_values(rows: EpisodeRows, profiles: dict[str, Profile], trusted: bool) -> Iterator[str]:
    """A note for each value with an outlier. A glitch, which would flatten the rest when normalised, is `BrokenEpisode`."""
    for kind, profile in profiles.items():
        if (values := rows.values(kind)) is None or not profile.low:
            continue
        low, high = np.array(profile.low), np.array(profile.high)
        # A value that is mostly constant, such as a gripper's, has no scale of its own.
        scale = np.where(high - low < MIN_RANGE, max(1, (high - low).max()), np.maximum(high - low, LEAST_RANGE))
        distances = np.maximum(np.maximum(low - values, values - high), 0) / scale
        strictness = np.where(high - low >= WIDE_RANGE, 10, 1)
        for column in np.flatnonzero(strictness * distances.max(0) > OUTLIER).tolist():
            gap, frame = _widest_gap(distances[:, column])
            gap *= strictness[column]
            note = (
                f"{kind} {profile.names[column] if profile.names else column} is {values[frame, column]:g} at frame "
                f"{frame}, far from its usual {low[column]:.3g} to {high[column]:.3g}"
            )
            if gap > GLITCH and not trusted:
                raise BrokenEpisode(
                    f"{note} (if that is no glitch, set prepare.trust_values=true, "
                    "which also turns off the check of units)"
                )
            if gap > OUTLIER:
                yield note


def _widest_gap(distances: np.ndarray) -> tuple[float, int]:
    """Its size, and the first frame beyond it. Real motion, however rare, passes through the values between."""
    ordered = np.sort(distances)
    gaps = ordered / (1 + np.r_[0, ordered[:-1]])
    return gaps.max().item(), int(np.argmax(distances >= ordered[gaps.argmax()]))


def watch_camera(frames: Frames, camera: str, numbers: Sequence[int], notes: list[str]) -> Frames:
    """Passes on the frames with those `numbers`, and adds a note if half or more in a row are black or frozen."""
    first: np.ndarray = np.empty(0)  # of the current run of like frames, which begins at `start`
    start, longest = 0, (range(0), False)
    with closing(frames):
        for index, frame in enumerate(frames):
            step = max(1, len(frame) // 32)
            pixels = frame[::step, ::step, :3].astype(np.int16)
            if black := bool(pixels.max() <= BLACK):
                pixels[:] = 0
            if pixels.shape != first.shape or np.abs(pixels - first).max() > CODEC_NOISE:
                first, start = pixels, index
            if index + 1 - start > len(longest[0]):
                longest = range(start, index + 1), black
            yield frame
    run, black = longest
    if len(run) >= max(len(numbers) / 2, LEAST_DEAD_FRAMES) or (black and len(run) == len(numbers)):
        fault = "is black" if black else "never changes"
        notes.append(f"camera {camera} {fault} in frames {numbers[run[0]]} to {numbers[run[-1]]}")
