"""Replays a recorded episode to a model, here or behind a server."""

from collections.abc import Iterator
from contextlib import contextmanager

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import PrepareSettings
from wamkit.launchers.workflows.model_source import ModelSource
from wamkit.pipeline.inference.replay import Replay, ReplayPolicy, plot, replay


def replay_episode(
    model: ModelSource, source: str, out: str, settings: PrepareSettings, episode: int | None, replan: int | None
) -> Replay:
    """Returns what `model` would have done during that `episode` of `source`, and plots it to the PNG file `out`."""
    if not out.lower().endswith(".png"):
        raise UserError(f"--out {out} should end in .png")
    with _open_actor(model) as actor:
        result = replay(actor, source, settings, episode, replan)
    plot(result, out)
    return result


@contextmanager
def _open_actor(model: ModelSource) -> Iterator[ReplayPolicy]:
    fields = set(ReplayPolicy._fields) - {"act"}
    if not model.is_server:
        policy = model.load()
        inputs = policy.spec.inputs
        yield ReplayPolicy(
            policy.act, policy.cameras, action_horizon=inputs.horizon, **inputs.model_dump(include=fields)
        )
        return
    with model.connect() as remote:
        described = {name: value for name, value in remote.metadata.items() if name in fields}
        if fields - ReplayPolicy._field_defaults.keys() - described.keys():
            raise UserError(f"{model.url} does not tell its cameras and sizes, as `wam serve` does")
        yield ReplayPolicy(remote.act, **described)
