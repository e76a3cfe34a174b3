"""Plays episodes against a policy server. It runs in a worker process, which loads no model."""

import os
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, Literal

import numpy as np

from wamkit.configs.errors import UserError, describe_value
from wamkit.pipeline.evaluation.benchmark import Benchmark, Episode, Scene, Simulator
from wamkit.pipeline.evaluation.chunks import ActionQueue
from wamkit.pipeline.evaluation.results import Outcome
from wamkit.pipeline.evaluation.video import side_by_side, write_video
from wamkit.pipeline.inference.client import RemotePolicy, build_request

WaitingFor = Literal["simulator", "policy"]


class EpisodeRunner:
    """Plays one episode at a time, and keeps its simulator and its connection for the next.

    Args:
        benchmark: The benchmark whose episodes are played.
        url: The policy server's address.
        api_key: The server's key, if it has one.
        video_urls: The episodes to record, and where each one's video goes.
    """

    def __init__(self, benchmark: Benchmark, url: str, api_key: str | None, video_urls: dict[Episode, str]) -> None:
        self.benchmark = benchmark
        self._url = url
        self._api_key = api_key
        self._video_urls = video_urls
        self._policy: RemotePolicy | None = None
        self._opened: tuple[Scene, Simulator] | None = None

    def play(self, episode: Episode, on_wait: Callable[[WaitingFor], None]) -> Outcome:
        """Plays `episode` to its end.

        Args:
            episode: The episode to play.
            on_wait: Is told what the runner will wait for next, so that a hang can be blamed on the right side.

        Raises:
            UserError: The policy or the simulator broke its interface. Any other error is a crash of the simulator.
        """
        settings = self.benchmark.settings
        simulator = self._simulator(episode.scene)
        simulator.start(episode)
        _check_attributes(simulator)
        limit = min(settings.max_steps or simulator.max_steps, simulator.max_steps)
        seeds = episode.random(settings.seed, "policy")
        queue = ActionQueue(settings.delay)
        prefix: dict[str, Any] = {}
        succeeded = False
        frames = []
        while queue.steps < limit and not succeeded:
            images, state = _observe(simulator)
            if episode in self._video_urls:
                frames.append(side_by_side(list(images.values())))
            # The paper gives every chunk the same noise.
            seed = settings.first_seed if settings.follows_paper else int(seeds.integers(2**31))
            on_wait("policy")
            request = build_request(self.benchmark.preset_class, images, state, simulator.instruction, seed)
            actions, prefix = self._request_actions(request | prefix)
            queue.add(actions)
            on_wait("simulator")
            for _ in range(min(settings.replan, limit - queue.steps)):
                action = queue.pop()
                render = queue.steps % settings.replan == 0 and queue.steps < limit
                succeeded = _advance(simulator, action, render)
                if succeeded:
                    break
        if frames:
            write_video(self._video_urls[episode], frames)
        return Outcome.of(
            episode,
            outcome="success" if succeeded else "failure",
            steps=queue.steps,
            jumps=queue.jumps(),
            prefix=bool(prefix) if settings.delay else None,
            instruction=simulator.instruction,
            renderer=os.environ.get("MUJOCO_GL"),
        )

    def _simulator(self, scene: Scene) -> Simulator:
        if self._opened:
            opened_for, simulator = self._opened
            if self.benchmark.shares_simulator(opened_for, scene):
                return simulator
            simulator.close()
            self._opened = None
        simulator = self.benchmark.open(scene)
        if not isinstance(simulator, Simulator):
            raise UserError(f"open() of {self.benchmark.name} should return a wamkit.Simulator, not {simulator!r:.80}")
        self._opened = (scene, simulator)
        return simulator

    def _request_actions(self, request: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        """Returns the chunk for `request`, and what the next request adds so that its chunk continues this one."""
        benchmark = self.benchmark
        if self._policy is None:
            self._policy = RemotePolicy(self._url, self._api_key, benchmark.settings.timeout)
        if benchmark.settings.protocol == "paper":
            request["noise"] = "torch"
        reply = self._policy.infer(request)
        try:
            if benchmark.raw_actions:
                actions = np.array(reply["actions"], float)
            else:
                actions = np.array(benchmark.preset_class.decode_reply(reply, self._policy.metadata), float)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"the policy's answer has no `actions`, an array of numbers ({error!r:.100})") from None
        _check_actions(actions, benchmark)
        benchmark.settings.require_max_delay(self._policy.max_delay)
        if not (benchmark.settings.delay and self._policy.max_delay):
            return actions, {}
        # The server takes a prefix in the form in which it sent it, not in the simulator's.
        sent = np.asarray(reply.get("actions"))
        if sent.shape[:1] != actions.shape[:1]:
            raise UserError(
                f"--delay needs the preset {benchmark.preset} to answer with `actions`, a row for each step"
            )
        left_over = sent[benchmark.settings.replan :]
        return actions, {"prev_chunk_left_over": left_over, "inference_delay": benchmark.settings.delay}


def _check_actions(actions: np.ndarray, benchmark: Benchmark) -> None:
    size = benchmark.action_dim
    if actions.ndim != 2 or actions.shape[1] != size:
        raise UserError(f"{benchmark.name} takes actions as [steps, {size}], not {list(actions.shape)}")
    benchmark.settings.require_horizon(len(actions))
    if not np.isfinite(actions).all():
        raise UserError("the policy gave actions that are not finite; check its weights")


def _check_attributes(simulator: Simulator) -> None:
    name = type(simulator).__name__
    if not isinstance(getattr(simulator, "instruction", None), str):
        raise UserError(f"{name} must set `instruction` to the task's text, on the class or in start()")
    max_steps = getattr(simulator, "max_steps", None)
    if not isinstance(max_steps, Integral) or int(max_steps) < 1:
        raise UserError(f"{name} must set `max_steps` to a whole number from 1, on the class or in start()")


def _observe(simulator: Simulator) -> tuple[Mapping[str, np.ndarray], np.ndarray | None]:
    """Returns the simulator's images and state, once they are checked."""
    method = f"{type(simulator).__name__}.observe()"
    observation = simulator.observe()
    is_pair = isinstance(observation, tuple | list) and len(observation) == 2
    if not (is_pair and isinstance(observation[0], Mapping) and observation[0]):
        raise UserError(f"{method} should return (images, state), where images is a dict from camera names to frames")
    images, state = observation
    for camera, image in images.items():
        is_rgb = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)
        if not is_rgb or not image.size:
            raise UserError(f"{method} should give {camera} as uint8 [height, width, 3], not {describe_value(image)}")
    if state is None:
        return images, None
    if not (isinstance(state, np.ndarray) and state.ndim == 1 and state.dtype.kind in "biuf"):
        raise UserError(f"{method} should give the state as a NumPy vector or None, not {describe_value(state)}")
    if not np.isfinite(state).all():
        raise FloatingPointError("the robot's state is not finite")
    return images, state


def _advance(simulator: Simulator, action: np.ndarray, render: bool) -> bool:
    succeeded = simulator.advance(action, render)
    # A reward, or the tuple of Gymnasium's `step`, would otherwise count as a success.
    if not isinstance(succeeded, bool | np.bool_):
        raise UserError(
            f"{type(simulator).__name__}.advance() should return whether the task has succeeded, "
            f"as True or False, not {describe_value(succeeded)}"
        )
    return bool(succeeded)
