"""What `wam inspect` says of a source."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.system import storage
from wamkit.data_prep.sources import health
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.discover import FoundSource, find_sources
from wamkit.data_prep.sources.episodes import KINDS, BrokenEpisode, FrameRequest, SourceEpisode, clear_tracebacks

SAMPLED_FRAMES = 3000


def describe_source(url: str, settings: PrepareSettings, verify: bool = False) -> dict[str, Any]:
    """What `prepare` would find at `url`. Several datasets are listed under `datasets`.

    With `verify` every episode is read. Otherwise a few of a local source are, and only the metadata of a remote one.
    """
    described = [_describe(dataset, verify) for dataset in find_sources([url], settings, download=False)]
    return described[0] if len(described) == 1 else {"datasets": described}


def _describe(dataset: FoundSource, verify: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"name": dataset.name}
    try:
        reader = dataset.open()
        found |= {"format": reader.format, "fps": reader.fps, "cameras": list(reader.cameras)}
        found |= {"action": list(reader.action), "action_dim": reader.action_dim}
        found |= {"state": list(reader.state), "state_dim": reader.state_dim}
        found |= {f"{kind}_names": list(reader.names(kind)) for kind in KINDS}
        found |= {"instructions": len(reader.instructions), "without_instruction": reader.without_instruction}
        cameras, fps = reader.choose_cameras(), reader.fps or dataset.settings.fps or 30
        episodes = reader.checked_episodes(cameras, fps)
        frames = sum(episode.length for episode in episodes)
        found |= {"left_out": dataset.left_out(reader, cameras), "episodes": len(episodes), "frames": frames}
        chosen = health.spread_out(episodes, len(episodes) or 1) if verify else _sample(reader, episodes, frames)
        notes, problems = _read(reader, chosen, cameras, fps)
    except UserError as error:
        return found | {"problems": [str(error)]}
    known = [f"{episode.name}: {episode.problem}" for episode in episodes if episode.problem]
    return found | {"episodes_read": len(chosen), "notes": notes, "problems": known + problems}


def _sample(reader: SourceReader, episodes: Sequence[SourceEpisode], frames: int) -> list[SourceEpisode]:
    count = SAMPLED_FRAMES * len(episodes) // max(1, frames)
    return health.spread_out(episodes, count) if count and storage.is_local(reader.folder.url) else []


def _read(
    reader: SourceReader, episodes: Sequence[SourceEpisode], cameras: Sequence[str], fps: float
) -> tuple[list[str], list[str]]:
    """The notes and the problems that show only on reading."""
    profiles = health.profile_values(reader, episodes)
    notes, problems = [], []
    for episode in episodes:
        request = FrameRequest(episode, range(episode.length), fps)
        try:
            found = list(health.check_values(reader.checked_rows(episode), profiles, reader.settings.trust_values))
            for camera in cameras:
                deque(
                    health.watch_camera(reader.checked_frames(camera, request), camera, request.wanted, found), maxlen=0
                )
            notes += [f"{episode.name}: {note}" for note in found]
        except BrokenEpisode as error:
            problems.append(f"{episode.name}: {error}")
            clear_tracebacks(error)
    return notes, problems
