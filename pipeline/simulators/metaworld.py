"""Meta-World tasks as a policy meets them: one camera, the robot's own state and an instruction."""

import warnings
from typing import Any, Self

import numpy as np

from wamkit.configs.errors import UserError, suggest
from wamkit.pipeline.simulators.physics import import_mujoco, opengl_error

INSTRUCTIONS = {
    "drawer-open": "open the drawer",
    "drawer-close": "close the drawer",
    "button-press": "press the button",
    "button-press-topdown": "press the button from above",
    "window-open": "open the window",
    "window-close": "close the window",
    "door-open": "open the door",
    "door-close": "close the door",
    "faucet-open": "open the faucet",
    "faucet-close": "close the faucet",
    "handle-press": "press the handle",
    "plate-slide": "slide the plate into the goal",
}
SAMPLE_TASKS = ["drawer-open", "button-press", "window-open", "door-open"]
CAMERA = "observation.images.front"
IMAGE_SIZE = 128
FPS = 80
MAX_STEPS = 500
STATE_NAMES = ["hand_x", "hand_y", "hand_z", "gripper_opening"]
ACTION_NAMES = ["move_x", "move_y", "move_z", "gripper_close"]

MUJOCO_CAMERA = "corner2"
_CAMERA_POSITION = (0.75, 0.075, 0.7)  # It is nearer than the stock one, so that objects cover enough pixels.
_PLACEMENTS_PER_DRAW = 50  # One `MT1` holds this many.


def instruction_for(task: str) -> str:
    """Returns the instruction of `task`, or raises a `UserError` if there is no such task."""
    if task not in INSTRUCTIONS:
        raise UserError(f"unknown Meta-World task {task}; {suggest(task, INSTRUCTIONS)}")
    return INSTRUCTIONS[task]


class MetaWorld:
    """One Meta-World `task`, with its scripted expert. Each `seed` gives an endless series of object placements."""

    def __init__(self, task: str, seed: int) -> None:
        self.task = task
        self.seed = seed
        self.instruction = instruction_for(task)
        self._name = f"{task}-v3"
        mujoco, self._metaworld = _import_simulator()
        self._env = self._metaworld.ALL_V3_ENVIRONMENTS[self._name]()
        self._expert = self._metaworld.policies.ENV_POLICY_MAP[self._name]()
        self._renderer = _fast_renderer(mujoco, self._env.model)
        self._draws: dict[int, list[Any]] = {}

    def reset(self, placement: int) -> None:
        """Starts an episode, which depends only on the task, the seed and the number `placement`."""
        draw, index = divmod(placement, _PLACEMENTS_PER_DRAW)
        if draw not in self._draws:
            seed = int(np.random.SeedSequence([self.seed, draw]).generate_state(1)[0])
            self._draws[draw] = self._metaworld.MT1(self._name, seed=seed).train_tasks
        self._env.set_task(self._draws[draw][index])
        self._observation, _ = self._env.reset()

    def step(self, action: np.ndarray) -> bool:
        """Applies `action` for 1/FPS seconds, and returns whether the task has now succeeded."""
        self._observation, *_, info = self._env.step(action)
        return bool(info["success"])

    def image(self) -> np.ndarray:
        """Renders the camera's frame, as uint8 [IMAGE_SIZE, IMAGE_SIZE, 3]. Nothing else renders."""
        self._renderer.update_scene(self._env.data, MUJOCO_CAMERA)
        return np.rot90(self._renderer.render(), 2).copy()  # The camera is mounted upside down.

    def state(self) -> np.ndarray:
        """Returns the hand's state, as float32 [4]. The rest of the observation would give the objects' places away."""
        return self._observation[: len(STATE_NAMES)].astype(np.float32)

    def expert_action(self) -> np.ndarray:
        """Returns the action of Meta-World's script, which does see the objects, as float32 [4] from −1 to 1."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Constant", UserWarning)  # It warns that its actions need clipping.
            action = self._expert.get_action(self._observation.copy())  # Some scripts write to their input.
        return np.clip(action, -1, 1).astype(np.float32)

    def close(self) -> None:
        """Releases the renderer and the environment."""
        self._renderer.close()
        self._env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _import_simulator() -> tuple[Any, Any]:
    try:
        mujoco = import_mujoco()
        import metaworld.policies
    except ModuleNotFoundError as error:
        raise UserError(f"{error.name} is not installed; in a clone, run: pip install '.[metaworld]'") from error
    return mujoco, metaworld


def _fast_renderer(mujoco: Any, model: Any) -> Any:
    """Returns a renderer without shadows, reflections and multisampling, which would take most of a CPU's time."""
    model.camera(MUJOCO_CAMERA).pos = _CAMERA_POSITION
    model.vis.quality.offsamples = 0
    model.vis.quality.shadowsize = 0
    model.vis.global_.offwidth = model.vis.global_.offheight = IMAGE_SIZE
    try:
        renderer = mujoco.Renderer(model, IMAGE_SIZE, IMAGE_SIZE)
    except (ImportError, AttributeError, RuntimeError, mujoco.FatalError) as error:
        raise opengl_error(error) from error
    for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
        renderer.scene.flags[flag] = False
    return renderer
