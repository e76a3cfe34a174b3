"""Meta-World as a benchmark: new placements, as they are or under one perturbation."""

from typing import override

import numpy as np

from wamkit.pipeline.evaluation.benchmark import Benchmark, Episode, Scene, Simulator
from wamkit.pipeline.simulators.metaworld import CAMERA, INSTRUCTIONS, MAX_STEPS, MUJOCO_CAMERA, SAMPLE_TASKS, MetaWorld
from wamkit.pipeline.simulators.physics import require_stable

GROUPS = ("clean", "camera", "light", "background", "noise", "robot", "language")
FIRST_PLACEMENT = 1_000_000  # `wam record` counts from 0, so whatever its seed, no demo has one of these.
REWORDED = {
    "drawer-open": ("pull the drawer out", "could you get that drawer open"),
    "drawer-close": ("push the drawer in", "could you get that drawer shut"),
    "button-press": ("push the button in", "could you give that button a push"),
    "button-press-topdown": ("push the button down", "could you push down on top of that button"),
    "window-open": ("slide the window open", "could you get that window open"),
    "window-close": ("slide the window shut", "could you get that window shut"),
    "door-open": ("pull the door open", "could you swing that door open"),
    "door-close": ("push the door shut", "could you swing that door shut"),
    "faucet-open": ("turn the tap on", "could you turn that faucet on"),
    "faucet-close": ("turn the tap off", "could you turn that faucet off"),
    "handle-press": ("push the handle down", "could you push down on that handle"),
    "plate-slide": ("push the plate to the goal", "could you move that plate into the net"),
}


class MetaWorldBenchmark(Benchmark):
    """The Meta-World benchmark. Each task can be played as it is (`clean`), or under one of six perturbations."""

    name = "metaworld"
    action_dim = 4
    trials = 20
    max_episode_steps = MAX_STEPS
    default_tasks = SAMPLE_TASKS
    default_groups = ("clean",)
    packages = ("metaworld", "mujoco")
    install = "in a clone, run: pip install '.[metaworld]'"

    @override
    def scenes(self) -> list[Scene]:
        return [Scene(task, group) for task in INSTRUCTIONS for group in GROUPS]

    @override
    def open(self, scene: Scene) -> "PerturbedMetaWorld":
        return PerturbedMetaWorld(scene.task, self.settings.seed)

    @override
    def shares_simulator(self, first: Scene, second: Scene) -> bool:
        return first.task == second.task


class PerturbedMetaWorld(MetaWorld, Simulator):
    """One Meta-World task, which applies the perturbation of each episode's group.

    A trial has the same placement in every group, so that groups can be compared episode by episode.
    """

    max_steps = MAX_STEPS

    def __init__(self, task: str, seed: int) -> None:
        super().__init__(task, seed)
        model = self._env.model
        perturbed = [model.cam_pos, model.light_diffuse, model.mat_rgba, self._env.hand_init_pos]
        self._originals = [(values, values.copy()) for values in perturbed]

    @override
    def start(self, episode: Episode) -> None:
        for values, original in self._originals:
            values[:] = original
        self.instruction = INSTRUCTIONS[self.task]
        self._noise = 0.0
        self._random = episode.random(self.seed, "scene")
        self._perturb(episode)
        self.reset(FIRST_PLACEMENT + episode.trial)

    def _perturb(self, episode: Episode) -> None:
        random = self._random
        model = self._env.model
        match episode.scene.group:
            case "camera":
                model.camera(MUJOCO_CAMERA).pos += random.uniform(-0.05, 0.05, 3)
            case "light":
                model.light_diffuse[:] *= random.uniform(0.2, 1.8) * random.uniform(0.7, 1.3, 3)
            case "background":
                for material in ("table_wood", "basic_floor"):
                    model.material(material).rgba[:3] = random.uniform(0.4, 1, 3)
            case "noise":
                self._noise = random.uniform(5, 25)
            case "robot":
                self._env.hand_init_pos += random.uniform(-0.05, 0.05, 3)
            case "language":
                self.instruction = REWORDED[self.task][episode.trial % 2]

    @override
    def observe(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        image = self.image()
        if self._noise:
            image = self._random.normal(image, self._noise).round().clip(0, 255).astype(np.uint8)
        return {CAMERA: image}, self.state()

    @override
    def advance(self, action: np.ndarray, render: bool) -> bool:
        done = self.step(action.clip(-1, 1).astype(np.float32))
        require_stable(self._env.data)
        return done
