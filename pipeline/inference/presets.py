"""What openpi's robot clients really send and expect, and how that meets a model's cameras and units."""

import logging
from typing import Any, NamedTuple

import numpy as np

from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import HORIZON, ModelSpec
from wamkit.data_prep.sources.base import match_camera, same_rate
from wamkit.pipeline.inference.noise import TorchSeed
from wamkit.pipeline.inference.policy import Observation
from wamkit.pipeline.inference.wire import picture_box

log = logging.getLogger(__name__)

MAX_SIDE = 8192
KEYS = ("state", "observation/state", "prompt", "seed", "noise")  # of a request, besides its images


class Robot(NamedTuple):
    cameras: tuple[str, ...]
    action_dim: int
    state_dim: int
    fps: float


ROBOTS = {
    "libero": Robot(("image", "wrist_image"), 7, 8, 20),
    "aloha": Robot(("cam_high", "cam_left_wrist", "cam_right_wrist", "cam_low"), 14, 14, 50),
}


class ClientAdapter:
    """Between one kind of client and one model. Making it refuses a model that does not fit that robot."""

    def __init__(self, spec: ModelSpec, settings: ServeSettings) -> None:
        self.spec, self.settings = spec, settings
        inputs, preset, robot = spec.inputs, settings.preset, ROBOTS.get(settings.preset)
        if robot and (inputs.action_dim != robot.action_dim or inputs.state_dim not in (0, robot.state_dim)):
            raise UserError(
                f"--preset {preset} is for {robot.action_dim} action and {robot.state_dim} state values, "
                f"and this model has {inputs.action_dim} and {inputs.state_dim}"
            )
        if robot and not same_rate(robot.fps, inputs.fps):
            log.warning("openpi's %s client runs at %g Hz; set it to this model's %g", preset, robot.fps, inputs.fps)
        if preset == "aloha" and settings.prompt is None:
            log.warning("openpi's ALOHA client sends no prompt, and will be refused unless you give --prompt")
        self.cameras = self._name_cameras(robot)
        self._barred: set[str] = set()
        # The paper's data has 1 for open and 0 for closed. Data that reaches −1 has the simulator's own values.
        self.converts_gripper = preset == "libero" and spec.scaling.action.min[-1] > -0.5

    def _name_cameras(self, robot: Robot | None) -> dict[str, str]:
        own = [tile.camera for tile in self.spec.inputs.tiles]
        found = [match_camera(camera, robot.cameras) if robot else camera for camera in own]
        names = self.settings.cameras or [name for name in found if name]
        if len(set(names)) != len(own) or len(names) != len(own):
            sent = f"; it sends {format_list(robot.cameras)}" if robot else ""
            raise UserError(
                f"--cameras must give the client's name for each of {format_list(own)}, in that order{sent}"
            )
        return dict(zip(own, names, strict=True))

    @property
    def metadata(self) -> dict[str, Any]:
        return {
            "preset": self.settings.preset,
            "paradigm": self.spec.architecture.paradigm,
            "cameras": list(self.cameras.values()),
            **self.spec.inputs.model_dump(include={"fps", "action_dim", "state_dim"}),
            **self.spec.inputs.model_dump(mode="json", include={"action_names", "state_names"}, exclude_defaults=True),
            "action_horizon": HORIZON,
            "converts_gripper": self.converts_gripper,
            **({"reset_pose": list(self.settings.reset_pose)} if self.settings.preset == "aloha" else {}),
        }

    def observation(self, message: dict[str, Any]) -> Observation:
        sent = self._images(message)
        self._refuse_unknown(message)
        prompt = message.get("prompt", self.settings.prompt)
        if prompt is None:
            raise UserError("the request has no `prompt`; send one, or start the server with --prompt")
        images = {camera: self._frame(name, sent) for camera, name in self.cameras.items()}
        state = message.get("observation/state", message.get("state")) if self.spec.inputs.state_dim else None
        return Observation(images, state, prompt, self._seed(message))

    def _refuse_unknown(self, message: dict[str, Any]) -> None:
        is_flat = self.settings.preset == "libero"
        known = [*KEYS, *(f"observation/{name}" for name in self.cameras.values())] if is_flat else [*KEYS, "images"]
        for key, value in message.items():
            # A camera that the model does not use is no setting.
            if key not in known and not (is_flat and isinstance(value, np.ndarray) and value.ndim == 3):
                name = f"{key!s:.60}"
                raise UserError(f"the request has the unknown key `{name}`; {suggest(name, known)}")
        if {"state", "observation/state"} <= message.keys():
            raise UserError("the request has both `state` and `observation/state`; send one")

    def _seed(self, message: dict[str, Any]) -> Any:
        seed = message.get("seed", self.settings.seed)
        if "noise" not in message:
            return seed
        if str(message["noise"]) != "torch" or not isinstance(seed, int):
            raise UserError('`noise` can only be "torch", and needs a `seed` that is a whole number')
        return TorchSeed(seed)

    def reply(self, actions: np.ndarray) -> np.ndarray:
        if not self.converts_gripper:
            return actions
        return np.hstack([actions[:, :-1], np.sign(1 - 2 * actions[:, -1:])])

    def _images(self, message: dict[str, Any]) -> dict[str, Any]:
        if self.settings.preset == "libero":
            return {str(key).removeprefix("observation/"): value for key, value in message.items()}
        if not isinstance(images := message.get("images"), dict):
            hint = "; openpi's LIBERO client needs --preset libero" if "observation/image" in message else ""
            raise UserError(f"the request needs `images`, a map with {format_list(self.cameras.values())}{hint}")
        return {str(name): image for name, image in images.items()}

    def _frame(self, name: str, sent: dict[str, Any]) -> np.ndarray:
        if (key := match_camera(name, list(sent))) is None:
            raise UserError(f"no image for the camera {name}; got {format_list(sent) or 'none':.300}")
        image, is_aloha = sent[key], self.settings.preset == "aloha"
        if not isinstance(image, np.ndarray) or image.ndim != 3 or not image.size or max(image.shape) > MAX_SIDE:
            raise UserError(f"{name} should be an array with three axes of 1 to {MAX_SIDE} values")
        if image.shape[0] == 3 and image.shape[2] != 3:
            if self.settings.preset == "plain":
                raise UserError(f"{name} has its channels first; openpi's ALOHA client needs --preset aloha")
            image = image.transpose(1, 2, 0)
        if image.dtype.kind == "f":
            if not (image.min() >= 0 and image.max() <= 1):
                raise UserError(f"{name} is {image.dtype}, so its values should lie between 0 and 1")
            image = (255 * image).round().astype(np.uint8)
        if is_aloha:
            image = _unpad(image, self.settings.camera_size)
            # The policy refuses plain bars. These may be a dark scene's.
            if name not in self._barred and not (image[[0, -1]].any() and image[:, [0, -1]].any()):
                self._barred.add(name)
                log.warning("%s still has black bars, which training never saw; is --camera-size right?", name)
        return image


def _unpad(image: np.ndarray, camera_size: tuple[int, int]) -> np.ndarray:
    """Training never saw black bars. Where they lie is worked out, since a dark scene would mislead a search."""
    picture = image[picture_box(camera_size, image.shape[:2])]
    return picture if np.count_nonzero(picture) == np.count_nonzero(image) else image
