"""Finds what a failing sensor leaves in an episode: values far from all others, and cameras that show nothing."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from wamkit.configs.base import Frozen
from wamkit.configs.spec import MIN_RANGE
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.episodes import KINDS, BrokenEpisode, EpisodeRows, Frames, SourceEpisode, clear_tracebacks

SAMPLED_EPISODES = 32
MIN_SCALE = 0.01  # so that a joint at rest is not measured against its own noise
# These are empty gaps, measured in the range of all nearer values. An outlier gets a note, and a glitch is broken.
OUTLIER = 100
GLITCH = 1000
WIDE_RANGE = 1  # A value that usually moves this far makes no such leaps, so a tenth of those gaps is enough.
BLACK = 16  # of 255
CODEC_NOISE = 3
MIN_DEAD_FRAMES = 8


class Profile(Frozen):
    """The usual range of a source's action or state values, measured on a sample of its episodes."""

    names: tuple[str, ...] = ()
    # The range leaves out the highest and lowest 1% of frames. It is empty if no episode could be read.
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    # By position, the two levels of each value that only switches between them, as a gripper command does.
    levels: dict[int, tuple[float, float]] = {}  # noqa: RUF012 (pydantic copies it)


def spread_out(episodes: Sequence[SourceEpisode], count: int) -> list[SourceEpisode]:
    """Returns up to `count` evenly spaced `episodes`, leaving out those with a known problem."""
    usable = [episode for episode in episodes if episode.length and not episode.problem]
    return usable[:: max(1, math.ceil(len(usable) / count))]


def sample_rows(reader: SourceReader, episodes: Sequence[SourceEpisode]) -> list[EpisodeRows]:
    """Returns the rows of an evenly spaced sample of the `episodes` of `reader`, without the broken ones."""
    sample = []
    for episode in spread_out(episodes, SAMPLED_EPISODES):
        try:
            sample.append(reader.checked_rows(episode))
        except BrokenEpisode as error:
            clear_tracebacks(error)  # it is reported when the episode is prepared
    return sample


def profile_values(reader: SourceReader, episodes: Sequence[SourceEpisode]) -> dict[str, Profile]:
    """Returns the profiles of the `action` and the `state`, from a sample of the `episodes` of `reader`."""
    sample = sample_rows(reader, episodes) if reader.action_dim or reader.state_dim else []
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
    """Yields a note for each value in `rows` that has an outlier, judged by `profiles`.

    Raises:
        BrokenEpisode: A value is so far out that normalising would flatten the rest, and the source is not `trusted`.
    """
    for kind, profile in profiles.items():
        values = rows.values(kind)
        if values is None or not profile.low:
            continue
        low = np.array(profile.low)
        high = np.array(profile.high)
        # A value that is mostly constant, such as a gripper's, has no scale of its own.
        scale = np.where(high - low < MIN_RANGE, max(1, (high - low).max()), np.maximum(high - low, MIN_SCALE))
        distances = np.maximum(np.maximum(low - values, values - high), 0) / scale
        strictness = np.where(high - low >= WIDE_RANGE, 10, 1)
        for column in np.flatnonzero(strictness * distances.max(0) > OUTLIER).tolist():
            gap, frame = _widest_gap(distances[:, column])
            gap *= strictness[column]
            label = profile.names[column] if profile.names else column
            note = (
                f"{kind} {label} is {values[frame, column]:g} at frame "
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
    """Returns the widest empty gap and the first frame beyond it. Real motion, however rare, leaves no gap."""
    ordered = np.sort(distances)
    gaps = ordered / (1 + np.r_[0, ordered[:-1]])
    return gaps.max().item(), int(np.argmax(distances >= ordered[gaps.argmax()]))


def watch_camera(frames: Frames, camera: str, numbers: Sequence[int], notes: list[str]) -> Frames:
    """Yields the `frames` of `camera`, which have those frame `numbers`, and watches for a dead camera.

    It appends to `notes` if half or more of the frames in a row are black or frozen.
    """
    first: np.ndarray = np.empty(0)  # the first image of the current run of similar frames, which begins at `start`
    start = 0
    longest = range(0)
    longest_is_black = False
    with closing(frames):
        for index, frame in enumerate(frames):
            step = max(1, len(frame) // 32)
            pixels = frame[::step, ::step, :3].astype(np.int16)
            black = bool(pixels.max() <= BLACK)
            if black:
                pixels[:] = 0
            if pixels.shape != first.shape or np.abs(pixels - first).max() > CODEC_NOISE:
                first = pixels
                start = index
            if index + 1 - start > len(longest):
                longest = range(start, index + 1)
                longest_is_black = black
            yield frame
    is_long = len(longest) >= max(len(numbers) / 2, MIN_DEAD_FRAMES)
    if is_long or (longest_is_black and len(longest) == len(numbers)):
        fault = "is black" if longest_is_black else "never changes"
        notes.append(f"camera {camera} {fault} in frames {numbers[longest[0]]} to {numbers[longest[-1]]}")
