"""Replays a recorded episode to a model, here or behind a server."""

from typing import TYPE_CHECKING

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import PrepareSettings
from wamkit.launchers.workflows.model_source import ModelSource
from wamkit.pipeline.evaluation.video import write_gif, write_video
from wamkit.pipeline.inference.client import RemotePolicy
from wamkit.pipeline.inference.replay import RecordedEpisode, Replay, ReplayPolicy, plot, replay

# These import torch, which a replay to a server does without.
if TYPE_CHECKING:
    from wamkit.pipeline.inference.policy import Policy
    from wamkit.pipeline.inference.replay_future import FutureComparison

_DESCRIPTION = set(ReplayPolicy._fields) - {"act"}


def replay_episode(
    model: ModelSource,
    source: str,
    settings: PrepareSettings,
    *,
    number: int | None,
    replan: int | None,
    out: str | None,
    video: str | None,
) -> tuple[Replay, "FutureComparison | None"]:
    """Shows a model one recorded episode.

    Args:
        model: The model, or its server.
        source: Recorded demos.
        settings: How to read them.
        number: The episode's number, or None for the first.
        replan: The number of steps between two frames that the model sees, or None for the default.
        out: A PNG file for the plot of the actions.
        video: An MP4 or GIF file for the real future beside the imagined one.

    Returns:
        What the model would have done, and with `video` what it imagined.
    """
    _check_outputs(model, out, video)
    future = None
    if model.is_server:
        with model.connect() as remote:
            actor = _remote_actor(remote, model.url)
            result = replay(actor, RecordedEpisode(actor, source, settings, number), replan)
    else:
        policy = model.load()
        actor = _local_actor(policy)
        episode = RecordedEpisode(actor, source, settings, number)
        result = replay(actor, episode, replan)
        if video:
            from wamkit.pipeline.inference.replay_future import compare_future

            future = compare_future(policy, episode, result.replan)
    if out:
        plot(result, out)
    if video and future:
        write = write_gif if video.lower().endswith(".gif") else write_video
        write(video, future.frames)
    return result, future


def _check_outputs(model: ModelSource, out: str | None, video: str | None) -> None:
    if out is None and video is None:
        raise UserError("give --out FILE.png for a plot of the actions, --video FILE.mp4 for the future, or both")
    if out is not None and not out.lower().endswith(".png"):
        raise UserError(f"--out {out} should end in .png")
    if video is not None and not video.lower().endswith((".mp4", ".gif")):
        raise UserError(f"--video {video} should end in .mp4 or .gif")
    if video and model.is_server:
        raise UserError("a server sends only actions; for --video, name the model in place of its address")


def _local_actor(policy: "Policy") -> ReplayPolicy:
    inputs = policy.spec.inputs
    described = inputs.model_dump(include=_DESCRIPTION)
    return ReplayPolicy(policy.act, policy.cameras, action_horizon=inputs.horizon, **described)


def _remote_actor(remote: RemotePolicy, url: str) -> ReplayPolicy:
    described = {name: value for name, value in remote.metadata.items() if name in _DESCRIPTION}
    if _DESCRIPTION - ReplayPolicy._field_defaults.keys() - described.keys():
        raise UserError(f"{url} does not tell its cameras and sizes, as `wam serve` does")
    return ReplayPolicy(remote.act, **described)
