"""Plays episodes against a policy server. It runs in a worker process, which loads no model."""

import os
from collections.abc import Callable
from typing import Literal

import numpy as np

from wamkit.configs.errors import UserError
from wamkit.pipeline.evaluation.benchmark import Benchmark, Episode, Scene, Simulator
from wamkit.pipeline.evaluation.results import Outcome
from wamkit.pipeline.evaluation.video import write_video
from wamkit.pipeline.inference.client import RemotePolicy, request

Waiting = Literal["simulator", "policy"]


class EpisodeRunner:
    """It keeps its simulator from one episode to the next. `tell` hears what it is about to wait for."""

    def __init__(self, benchmark: Benchmark, url: str, api_key: str | None, films: dict[Episode, str]) -> None:
        self.benchmark, self._address, self._films = benchmark, (url, api_key), films
        self._policy: RemotePolicy | None = None
        self._open: tuple[Scene, Simulator] | None = None

    def play(self, episode: Episode, tell: Callable[[Waiting], None]) -> Outcome:
        settings, simulator = self.benchmark.settings, self._simulator(episode.scene)
        simulator.start(episode)
        limit = min(settings.max_steps or simulator.max_steps, simulator.max_steps)
        seeds, steps, done = episode.random(settings.seed, "policy"), 0, False
        frames = []
        while steps < limit and not done:
            images, state = simulator.observe()
            frames += [np.hstack(list(images.values()))] if episode in self._films else []
            if not np.isfinite(state).all():
                raise FloatingPointError("the robot's state is not finite")
            # The paper gives every chunk the same noise.
            seed = settings.first_seed if settings.follows_paper else int(seeds.integers(2**31))
            tell("policy")
            actions = self._ask(images, state, simulator.instruction, seed)[: limit - steps]
            tell("simulator")
            for action in actions:
                steps += 1
                if done := simulator.advance(action, look=steps % settings.replan == 0 and steps < limit):
                    break
        if frames:
            write_video(self._films[episode], frames)
        found = {"steps": steps, "instruction": simulator.instruction, "renderer": os.environ.get("MUJOCO_GL")}
        return Outcome.of(episode, outcome="success" if done else "failure", **found)

    def _simulator(self, scene: Scene) -> Simulator:
        if self._open and not self.benchmark.shares_simulator(self._open[0], scene):
            self._open[1].close()
            self._open = None
        self._open = self._open or (scene, self.benchmark.open(scene))
        return self._open[1]

    def _ask(self, images: dict[str, np.ndarray], state: np.ndarray, instruction: str, seed: int) -> np.ndarray:
        self._policy = self._policy or RemotePolicy(*self._address, self.benchmark.settings.timeout)
        noise = {"noise": "torch"} if self.benchmark.settings.protocol == "paper" else {}
        answer = self._policy.infer(request(self.benchmark.preset, images, state, instruction, seed) | noise)
        replan, size = self.benchmark.settings.replan, self.benchmark.action_dim
        try:
            actions = np.array(answer["actions"], float)
        except (KeyError, TypeError, ValueError):
            raise UserError("the policy's answer has no `actions`, an array of numbers") from None
        if actions.ndim != 2 or actions.shape[1] != size:
            raise UserError(f"{self.benchmark.name} takes actions as [steps, {size}], not {list(actions.shape)}")
        if len(actions) < replan:
            raise UserError(f"the policy gives {len(actions)} actions at a time; use --replan {len(actions)} or less")
        if not np.isfinite(actions).all():
            raise UserError("the policy gave actions that are not finite; check its weights")
        return actions[:replan]
