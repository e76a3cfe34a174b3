"""Shows what a policy would have done during a recorded episode, as a check before a robot moves."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.evaluation import DEFAULT_REPLAN
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.system import storage
from wamkit.data_prep.sources import FoundSource, find_sources
from wamkit.data_prep.sources.base import FrameRequest, SourceEpisode, SourceReader, same_rate
from wamkit.data_prep.sources.targets import check_thinning

log = logging.getLogger(__name__)

ActArguments = tuple[dict[str, np.ndarray], np.ndarray | None, str, int]  # images, state, instruction and seed


class ReplayPolicy(NamedTuple):
    """What replay needs of a policy, which may be in this process or behind a server."""

    act: Callable[..., np.ndarray]
    cameras: Sequence[str]
    fps: float
    action_dim: int
    state_dim: int
    action_horizon: int
    action_names: Sequence[str] = ()
    state_names: Sequence[str] = ()


class Replay(NamedTuple):
    """The recorded and the predicted actions of one episode."""

    title: str
    fps: float
    replan: int
    recorded: np.ndarray  # [frames, A]
    predicted: np.ndarray  # [frames, A], from the first `replan` steps of each chunk
    names: Sequence[str] = ()  # These name the action values, if they have names.

    def errors(self) -> list[dict[str, Any]]:
        """Returns each action value's errors. A policy no better than a constant has `rms_error` = `recorded_std`."""
        gaps = np.abs(self.predicted - self.recorded).T
        return [
            {"rms_error": np.sqrt(np.mean(gap**2)).item(), "max_error": gap.max().item(), "recorded_std": std.item()}
            for gap, std in zip(gaps, self.recorded.std(0), strict=True)
        ]


class RecordedEpisode:
    """One episode of recorded demos, as a policy would have seen it.

    Args:
        policy: The policy that it is shown to.
        source: Recorded demos, which are read as `wam prepare` reads them.
        settings: How to read them.
        number: The episode's number. None means the first episode.

    Attributes:
        title: The episode's name and its first instruction.
        length: The number of its frames.
        actions: The recorded actions [frames, A].
        action_names: The names of the action values, if they have names.

    Raises:
        UserError: The episode is missing or broken, or is not of the robot that the model was trained on.
    """

    def __init__(self, policy: ReplayPolicy, source: str, settings: PrepareSettings, number: int | None) -> None:
        reader = _open_source(policy, source, settings)
        cameras = reader.choose_cameras() if reader.settings.cameras else list(map(reader.find_camera, policy.cameras))
        if len(cameras) != len(policy.cameras):
            raise UserError(f"prepare.cameras should name a camera for each of {format_list(policy.cameras)}")
        episodes = reader.checked_episodes(cameras, policy.fps)
        check_thinning(reader, episodes)
        self._policy = policy
        self._reader = reader
        self._cameras = cameras
        self._episode = _choose_episode(episodes, number, source)
        self._rows = reader.checked_rows(self._episode)
        assert self._rows.actions is not None
        self.title = f"{self._episode.name}: {self._rows.instructions[0] or 'no instruction'}"
        self.length = self._episode.length
        self.actions = self._rows.actions
        self.action_names = policy.action_names or reader.names("action")

    def observations(self, steps: Sequence[int], activity: str) -> Iterator[ActArguments]:
        """Yields the observation at each of the ascending `steps`. `activity` labels the progress bar."""
        policy = self._policy
        rows = self._rows
        request = FrameRequest(self._episode, list(steps), policy.fps)
        channels = slice(2, None, -1) if self._reader.settings.swap_red_blue else slice(3)
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(self._reader.checked_frames(name, request))) for name in self._cameras
            ]
            for step, *frames in zip(tqdm(steps, activity, delay=2, disable=None), *streams, strict=True):
                state = rows.states[step] if policy.state_dim and rows.states is not None else None
                images = {camera: frame[..., channels] for camera, frame in zip(policy.cameras, frames, strict=True)}
                yield images, state, rows.instructions[step], step


def replay(policy: ReplayPolicy, episode: RecordedEpisode, replan: int | None) -> Replay:
    """Shows a policy the frames and states of a recorded episode, and collects its actions.

    Args:
        policy: The policy to check.
        episode: What it is shown.
        replan: The number of steps that are used of each chunk, before the policy sees another frame. None means
            10, or the whole of a shorter chunk.
    """
    replan = min(DEFAULT_REPLAN, policy.action_horizon) if replan is None else replan
    if not 1 <= replan <= policy.action_horizon:
        raise UserError(f"--replan should be from 1 to {policy.action_horizon}")
    observations = episode.observations(range(0, episode.length, replan), "replaying")
    chunks = [policy.act(*observation)[:replan] for observation in observations]
    predicted = np.concatenate(chunks)[: episode.length]
    return Replay(episode.title, policy.fps, replan, episode.actions, predicted, episode.action_names)


def _open_source(policy: ReplayPolicy, source: str, settings: PrepareSettings) -> SourceReader:
    # A lab's one file of settings also names its other sources.
    datasets = find_sources([source], settings, known=list(settings.sources))
    if len(datasets) > 1:
        raise UserError(
            f"{source} holds several datasets; name one of {format_list(dataset.url for dataset in datasets)}"
        )
    reader = _open_at_rate(datasets[0], policy.fps)
    if reader.action_dim != policy.action_dim or policy.state_dim not in (0, reader.state_dim):
        raise UserError(
            f"{source} has {reader.action_dim} action and {reader.state_dim} state values, and the model "
            f"{policy.action_dim} and {policy.state_dim}; replay demos of the robot that it was trained on"
        )
    if reader.fps and not same_rate(reader.fps, policy.fps):
        raise UserError(f"{source} runs at {reader.fps:g} fps, and the model acts at {policy.fps:g}")
    reader.match_order("action", policy.action_names, datasets[0].name, "the model")
    reader.match_order("state", policy.state_names, datasets[0].name, "the model")
    if reader.settings.instruction is not None and not reader.without_instruction:
        log.warning("prepare.instruction is not used: the episodes of %s have their own", source)
    return reader


def _open_at_rate(dataset: FoundSource, fps: float) -> SourceReader:
    """Opens `dataset`, and thins it if its rate is a whole multiple of `fps`, as that of a thinned model's demos is."""
    reader = dataset.open()
    thin = round((reader.fps or fps) / fps)
    if dataset.settings.thin > 1 or thin < 2 or not same_rate(reader.fps or fps, thin * fps):
        return reader
    log.info(
        "%s runs at %g fps and the model at %g, so it is read with prepare.thin=%d", dataset.url, reader.fps, fps, thin
    )
    return replace(dataset, settings=dataset.settings.model_copy(update={"thin": thin})).open()


def _choose_episode(episodes: Sequence[SourceEpisode], number: int | None, source: str) -> SourceEpisode:
    episode = next((episode for episode in episodes if number in (None, episode.number)), None)
    if episode is None:
        raise UserError(f"{source} has no episode {number}; it has {format_list(each.number for each in episodes)}")
    if episode.problem or not episode.length:
        raise UserError(f"{source}, {episode.name}: {episode.problem or 'it is empty'}")
    return episode


def plot(result: Replay, url: str) -> None:
    """Writes a PNG to `url`, with a panel for each action value of `result`."""
    from matplotlib.figure import Figure

    frames, joints = result.recorded.shape
    columns = _column_count(joints)
    rows = math.ceil(joints / columns)
    figure = Figure(figsize=(3 + 5 * columns, 1 + 1.5 * rows), layout="constrained")
    seconds = np.arange(frames) / result.fps
    # The panels go down the columns, so that two arms stand side by side.
    panels = figure.subplots(rows, columns, sharex=True, squeeze=False).T.flatten()
    for joint, axes in enumerate(panels[:joints]):
        axes.plot(seconds, result.recorded[:, joint], color="0.2", label="recorded")
        axes.plot(seconds, result.predicted[:, joint], ".-", markevery=result.replan, color="C1", label="predicted")
        axes.set_title(result.names[joint] if result.names else f"action {joint}", loc="left", parse_math=False)
    for axes in panels[joints:]:
        axes.set_visible(False)
    panels[0].legend()
    figure.suptitle(result.title[:150], parse_math=False, wrap=False)
    figure.supxlabel("seconds; a dot marks the start of each chunk")
    with storage.writing(url) as path:
        figure.savefig(path, format="png")


def _column_count(panels: int) -> int:
    if panels <= 4:
        return 1
    return 2 if panels <= 16 else 4
