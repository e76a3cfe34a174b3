"""LIBERO's four suites, from the official initial states, as the paper's evaluation plays them."""

import io
import logging
import runpy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np

from wamkit.configs.errors import UserError
from wamkit.pipeline.evaluation.benchmark import Benchmark, Episode, Scene, Simulator
from wamkit.pipeline.simulators.physics import import_mujoco, require_stable

# The number of steps after which an episode of each suite has failed.
SUITES = {"libero_spatial": 400, "libero_object": 400, "libero_goal": 400, "libero_10": 700}
CAMERAS = {"image": "agentview_image", "wrist_image": "robot0_eye_in_hand_image"}
STATE = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
IMAGE_SIZE = 256
SETTLE_STEPS = 30  # Objects start in the air.
NO_OP = (0, 0, 0, 0, 0, 0, -1)
RESET_ATTEMPTS = 100
PAPER_MUJOCO = "3.3.2"  # This version also rendered the paper's training data.


class Libero(Benchmark):
    """The LIBERO benchmark. A task is named `SUITE:NUMBER`, and its group is its suite."""

    name = "libero"
    action_dim = 7
    trials = 50
    max_trials = 50
    max_episode_steps = max(SUITES.values())
    packages: ClassVar[Sequence[str]] = ("hf-libero", "robosuite", "mujoco")
    install = "it needs Python 3.12, so run make libero-env in a clone, and use .venv/libero/bin/wam"
    preset = "libero"
    raw_actions = True  # The preset's reply has the simulator's own gripper values.
    has_paper_protocol = True
    module: ClassVar[str] = "libero.libero"

    @override
    def scenes(self) -> list[Scene]:
        mujoco_version = self.versions["mujoco"]
        if self.settings.protocol == "paper" and mujoco_version != PAPER_MUJOCO:
            raise UserError(
                f"--protocol paper needs MuJoCo {PAPER_MUJOCO}, not {mujoco_version}; "
                f"run pip install mujoco=={PAPER_MUJOCO}, or use --protocol paper-like"
            )
        # The package prints, and on a terminal asks questions. Its assets are downloaded here, before the workers
        # can race for them.
        with redirect_stdout(io.StringIO()):
            package = import_module(self.module)
            self.require_assets(package)
        # The table is read apart from its package, which would load OpenGL into the process that holds the model.
        names = runpy.run_path(f"{package.__path__[0]}/benchmark/libero_suite_task_map.py")["libero_task_map"]
        return [
            Scene(f"{suite}:{number}", self.group_of(suite, name))
            for suite in SUITES
            for number, name in enumerate(names[suite])
        ]

    def require_assets(self, package: Any) -> None:
        """Raises a `UserError` unless LIBERO's imported `package` has its assets, or can download them."""
        folder = package.get_assets_path()
        if not Path(folder, "scenes").exists():
            raise UserError(f"LIBERO could not download its assets; try with internet, or put them in {folder}")

    def group_of(self, suite: str, name: str) -> str:
        """Returns the group of the task that `suite` lists as `name`."""
        return suite

    @override
    def open(self, scene: Scene) -> "LiberoSimulator":
        import_mujoco()
        return LiberoSimulator(self.module, scene.task, self.settings.first_seed)


class LiberoSimulator(Simulator):
    """One LIBERO task, which renders only the frames that the policy sees.

    Args:
        module: The package that has the task, which is LIBERO's or LIBERO-Plus's.
        task: The task, as `SUITE:NUMBER`.
        seed: The seed of the scene's random placements.
    """

    def __init__(self, module: str, task: str, seed: int) -> None:
        with _without_log_files():
            self._envs = import_module(f"{module}.envs")
        suite_name, _, number_text = task.partition(":")
        number = int(number_text)
        suite = import_module(f"{module}.benchmark").get_benchmark(suite_name)()
        self.instruction = suite.get_task(number).language
        self.max_steps = SUITES[suite_name]
        self._initial_states = suite.get_task_init_states(number)
        self._bddl_file = suite.get_task_bddl_file_path(number)
        self._seed = seed
        self._random_state: Any
        self._create_env()

    @override
    def start(self, episode: Episode) -> None:
        # An initial state omits the furniture, which each reset places anew. So trial n always follows reset n + 1.
        if self._resets > episode.trial:
            self.close()
            self._create_env()
        self._enable_sensors(False)
        np.random.set_state(self._random_state)
        while self._resets <= episode.trial:
            self._reset()
        self._random_state = np.random.get_state()
        self._wrapper.set_init_state(self._initial_states[episode.trial])
        for step in range(1, SETTLE_STEPS + 1):
            self.advance(np.array(NO_OP), render=step == SETTLE_STEPS)

    @override
    def advance(self, action: np.ndarray, render: bool) -> bool:
        self._enable_sensors(render)
        # LIBERO-Plus adds its sensor noise in the wrapper, which fails where there is no image.
        env = self._wrapper if render else self._env
        self._observation, _, done, _ = env.step(action)
        require_stable(self._env.sim.data._data)
        return bool(done)

    @override
    def observe(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        from robosuite.utils.transform_utils import quat2axisangle

        position, quaternion, fingers = (self._observation[name] for name in STATE)
        images = {camera: np.rot90(self._observation[name], 2).copy() for camera, name in CAMERAS.items()}
        return images, np.concatenate([position, quat2axisangle(quaternion), fingers], dtype=np.float32)

    @override
    def close(self) -> None:
        self._wrapper.close()

    def _create_env(self) -> None:
        np.random.seed(self._seed)
        self._wrapper = self._envs.OffScreenRenderEnv(
            bddl_file_name=self._bddl_file, camera_heights=IMAGE_SIZE, camera_widths=IMAGE_SIZE
        )
        self._env = self._wrapper.env
        self._wrapper.seed(self._seed)
        self._resets = 0
        self._random_state = np.random.get_state()

    def _reset(self) -> None:
        """Resets without the wrapper, which would retry any error for ever."""
        from robosuite.utils.errors import RandomizationError

        for _ in range(RESET_ATTEMPTS):
            with suppress(RandomizationError):
                self._env.reset()
                self._resets += 1
                return
        raise RuntimeError(f"the objects could not be placed in {RESET_ATTEMPTS} attempts")

    def _enable_sensors(self, enabled: bool) -> None:
        """Samples only what the policy will see, and at the moment within a step at which robosuite would."""
        sensors = self._env._observables
        clock = sensors[STATE[0]]  # This sensor stays on, and the others copy its timing.
        for name, sensor in sensors.items():
            sensor._enabled = sensor is clock or (enabled and name in (*STATE, *CAMERAS.values()))
            sensor._time_since_last_sample = clock._time_since_last_sample
            sensor._sampled = clock._sampled


@contextmanager
def _without_log_files() -> Iterator[None]:
    """On import, robosuite opens /tmp/robosuite.log, which fails for the second user of a machine."""
    file_handler = logging.FileHandler
    vars(logging)["FileHandler"] = lambda *_: logging.NullHandler()
    try:
        yield
    finally:
        vars(logging)["FileHandler"] = file_handler
