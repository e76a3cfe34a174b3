"""Lowers the frame rate of any reader's demos by a whole factor."""

import math
from collections.abc import Iterable, Sequence
from typing import override

import numpy as np

from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.episodes import EpisodeRows, FrameRequest, Frames, SourceEpisode
from wamkit.data_prep.sources.folder import SourceFolder


class ThinnedReader(SourceReader):
    """Gives every `thin`-th frame of what the reader `recorded` gives, as if the demos were recorded at that rate."""

    def __init__(self, recorded: SourceReader) -> None:
        super().__init__(recorded.folder, recorded.settings)
        # These are the attributes that a reader sets, each of which the base class annotates.
        for name in SourceReader.__annotations__:
            setattr(self, name, getattr(recorded, name))
        self.recorded = recorded
        self.thin = recorded.settings.thin
        self.fps = recorded.fps / self.thin if recorded.fps else None
        self._lengths: dict[int, int] = {}  # as recorded, by episode number

    @classmethod
    @override
    def find_datasets(cls, folder: SourceFolder) -> Iterable[SourceFolder]:
        return []

    @override
    def value_names(self, kind: str) -> tuple[str, ...]:
        return self.recorded.value_names(kind)

    @override
    def episodes(self, cameras: Sequence[str], fps: float) -> list[SourceEpisode]:
        episodes = self.recorded.checked_episodes(cameras, fps * self.thin)
        self._lengths = {episode.number: episode.length for episode in episodes}
        return [episode._replace(length=math.ceil(episode.length / self.thin)) for episode in episodes]

    @override
    def rows(self, episode: SourceEpisode) -> EpisodeRows:
        whole = self.as_recorded(episode)
        rows = self.recorded.checked_rows(whole)
        kept = np.arange(0, whole.length, self.thin)
        # The last target before the next kept frame is the one that took the robot there. The first would lag behind.
        last_targets = np.minimum(kept + self.thin, whole.length) - 1
        # The flags stay whole, since a success may be marked only in a frame that is dropped.
        return rows._replace(
            instructions=[rows.instructions[frame] for frame in kept.tolist()],
            actions=None if rows.actions is None else rows.actions[last_targets],
            states=None if rows.states is None else rows.states[kept],
        )

    @override
    def frames(self, camera: str, request: FrameRequest) -> Frames:
        wanted = [number * self.thin for number in request.wanted]
        whole = request._replace(episode=self.as_recorded(request.episode), wanted=wanted, fps=request.fps * self.thin)
        return self.recorded.checked_frames(camera, whole)

    @override
    def video_hash(self, camera: str, episode: SourceEpisode) -> str:
        return self.recorded.video_hash(camera, self.as_recorded(episode))

    @property
    @override
    def has_own_hash(self) -> bool:
        return self.recorded.has_own_hash

    def as_recorded(self, episode: SourceEpisode) -> SourceEpisode:
        """Returns one of the listed episodes with the length that it has before thinning."""
        return episode._replace(length=self._lengths[episode.number])
