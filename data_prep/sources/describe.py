"""Describes a source for `wam inspect`."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.system import storage
from wamkit.data_prep.sources import health
from wamkit.data_prep.sources.base import ASSUMED_FPS, SourceReader
from wamkit.data_prep.sources.discover import FoundSource, find_sources
from wamkit.data_prep.sources.episodes import KINDS, BrokenEpisode, FrameRequest, SourceEpisode, clear_tracebacks

SAMPLED_FRAMES = 3000


def describe_source(url: str, settings: PrepareSettings, verify: bool = False) -> dict[str, Any]:
    """Returns what `prepare` would find at `url` with `settings`. Several datasets are listed under `datasets`.

    With `verify`, every episode is read. Otherwise it reads a few episodes of a local source, and of a remote one only
    what its reader needs to open it.
    """
    described = [_describe(dataset, verify) for dataset in find_sources([url], settings, download=False)]
    return described[0] if len(described) == 1 else {"datasets": described}


def _describe(dataset: FoundSource, verify: bool) -> dict[str, Any]:
    # It is filled step by step, so that what was found before an error is still shown.
    description: dict[str, Any] = {"name": dataset.name}
    try:
        reader = dataset.open()
        description |= {"format": reader.format, "fps": reader.fps, "cameras": list(reader.cameras)}
        description |= {"action": list(reader.action), "action_dim": reader.action_dim}
        description |= {"state": list(reader.state), "state_dim": reader.state_dim}
        description |= {f"{kind}_names": list(reader.names(kind)) for kind in KINDS}
        description |= {"instructions": len(reader.instructions), "without_instruction": reader.without_instruction}
        cameras = reader.choose_cameras()
        fps = reader.fps or dataset.settings.fps or ASSUMED_FPS
        episodes = reader.checked_episodes(cameras, fps)
        frames = sum(episode.length for episode in episodes)
        description |= {"left_out": dataset.left_out(reader, cameras), "episodes": len(episodes), "frames": frames}
        chosen = health.spread_out(episodes, len(episodes) or 1) if verify else _sample(reader, episodes, frames)
        notes, problems = _read(reader, chosen, cameras, fps)
    except UserError as error:
        return description | {"problems": [str(error)]}
    known_problems = [f"{episode.name}: {episode.problem}" for episode in episodes if episode.problem]
    return description | {"episodes_read": len(chosen), "notes": notes, "problems": known_problems + problems}


def _sample(reader: SourceReader, episodes: Sequence[SourceEpisode], frames: int) -> list[SourceEpisode]:
    count = SAMPLED_FRAMES * len(episodes) // max(1, frames)
    return health.spread_out(episodes, count) if count and storage.is_local(reader.folder.url) else []


def _read(
    reader: SourceReader, episodes: Sequence[SourceEpisode], cameras: Sequence[str], fps: float
) -> tuple[list[str], list[str]]:
    """Reads `episodes`, and returns the notes and the problems that it finds."""
    profiles = health.profile_values(reader, episodes)
    notes = []
    problems = []
    for episode in episodes:
        request = FrameRequest(episode, range(episode.length), fps)
        try:
            rows = reader.checked_rows(episode)
            episode_notes = list(health.check_values(rows, profiles, reader.settings.trust_values))
            for camera in cameras:
                frames = reader.checked_frames(camera, request)
                deque(health.watch_camera(frames, camera, request.wanted, episode_notes), maxlen=0)
            notes += [f"{episode.name}: {note}" for note in episode_notes]
        except BrokenEpisode as error:
            problems.append(f"{episode.name}: {error}")
            clear_tracebacks(error)
    return notes, problems
