"""Applies a serve preset to one model, and makes the checks that are the same for every preset."""

import logging
from typing import Any

import numpy as np

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import Inputs, ModelSpec
from wamkit.data_prep.sources.base import match_camera, same_rate
from wamkit.pipeline.inference import wire
from wamkit.pipeline.inference.noise import TorchSeed
from wamkit.pipeline.inference.observation import Observation
from wamkit.pipeline.inference.presets import REQUEST_KEYS, SHARED_KEYS, ServePreset, load_preset, refuse_unknown_keys

log = logging.getLogger(__name__)

MAX_IMAGE_SIDE = 8192
_PRESET_HINTS = {
    "observation/image": "; openpi's LIBERO client needs --preset libero",
    "observation/exterior_image_1_left": "; openpi's DROID program needs --preset droid",
}


class ClientAdapter:
    """Turns a client's messages into observations, and actions into replies, for the preset that `settings` names.

    Attributes:
        cameras: The client's name for each of the model's cameras.
        metadata: What the server sends to each client when it connects.

    Raises:
        UserError: The preset cannot be loaded, or the model does not fit its robot.
    """

    def __init__(self, spec: ModelSpec, settings: ServeSettings) -> None:
        self.spec = spec
        self.settings = settings
        preset_class = load_preset(settings.preset)
        _check_robot(preset_class, spec.inputs)
        self.preset = preset_class(spec, settings)
        _warn_of_rate(preset_class, spec.inputs)
        self.cameras = self._match_cameras()
        self.metadata = self._build_metadata()

    def observation(self, message: dict[str, Any]) -> Observation:
        """Returns the observation in a client's `message`, or raises a `UserError` that says what is wrong."""
        request = self._decode(message)
        sent_images = self._images(request)
        refuse_unknown_keys(request, [*REQUEST_KEYS, "images"])
        if "state" in request and "observation/state" in request:
            raise UserError("the request has both `state` and `observation/state`; send one")
        prompt = request.get("prompt", self.settings.prompt)
        if prompt is None:
            raise UserError("the request has no `prompt`; send one, or start the server with --prompt")
        images = {camera: self._frame(name, sent_images) for camera, name in self.cameras.items()}
        state = request.get("observation/state", request.get("state")) if self.spec.inputs.state_dim else None
        prefix = (request.get("prev_chunk_left_over"), request.get("inference_delay"))
        return Observation(images, state, prompt, self._seed(request), *prefix)

    def reply(self, actions: np.ndarray) -> dict[str, Any]:
        """Returns the message that gives a client its `actions`."""
        return self._require_dict("encode_reply", self.preset.encode_reply(actions[: self.preset.action_horizon]))

    def _match_cameras(self) -> dict[str, str]:
        model_cameras = [tile.camera for tile in self.spec.inputs.tiles]
        client_cameras = self.preset.cameras or model_cameras
        matches = [match_camera(camera, client_cameras) for camera in model_cameras]
        names = self.settings.cameras or [name for name in matches if name]
        if len(names) != len(model_cameras) or len(set(names)) != len(names):
            hint = f"; it sends {format_list(self.preset.cameras)}" if self.preset.cameras else ""
            raise UserError(
                f"--cameras must give the client's name for each of {format_list(model_cameras)}, in that order{hint}"
            )
        return dict(zip(model_cameras, names, strict=True))

    def _build_metadata(self) -> dict[str, Any]:
        inputs = self.spec.inputs
        horizon = self.preset.action_horizon or inputs.horizon
        shared = {
            "preset": self.preset.name,
            "paradigm": self.spec.architecture.paradigm,
            "cameras": list(self.cameras.values()),
            **inputs.model_dump(include={"fps", "action_dim", "state_dim"}),
            **inputs.model_dump(mode="json", include={"action_names", "state_names"}, exclude_defaults=True),
            "action_horizon": horizon,
            # A longer delay would leave no new action in a reply that the preset has cut.
            "max_delay": min(self.spec.architecture.max_delay, horizon - 1),
        }
        own = self._require_dict("metadata", self.preset.metadata())
        if clashes := sorted(shared.keys() & own.keys()):
            raise UserError(f"the preset {self.preset.name} cannot replace `{clashes[0]}` in the metadata; rename it")
        wire.pack(own)  # What cannot be sent is refused now, and not on every connection.
        return shared | {"converts_gripper": False} | own

    def _decode(self, message: dict[str, Any]) -> dict[str, Any]:
        shared = {key: message[key] for key in SHARED_KEYS if key in message}
        rest = {key: value for key, value in message.items() if key not in shared}
        if shared.get("prev_chunk_left_over") is not None:
            shared["prev_chunk_left_over"] = self._decode_prefix(shared["prev_chunk_left_over"])
        try:
            request = self.preset.decode_request(rest)
        except KeyError as error:
            raise UserError(
                f"the preset {self.preset.name} looks for the key {error!s:.60}, "
                f"and the request has {format_list(message) or 'none':.300}"
            ) from None
        return self._require_dict("decode_request", request) | shared

    def _decode_prefix(self, sent: Any) -> np.ndarray:
        try:
            rows = np.array(sent, np.float64)
            return self.preset.decode_prefix(rows, self.metadata) if rows.size else rows
        except (TypeError, ValueError, IndexError) as error:
            raise UserError(f"prev_chunk_left_over should be rows of an earlier reply ({error!s:.100})") from None

    def _require_dict(self, method: str, result: object) -> dict[str, Any]:
        if not isinstance(result, dict):
            raise UserError(
                f"{type(self.preset).__name__}.{method}() should return a dict, not {type(result).__name__}"
            )
        return result

    def _images(self, request: dict[str, Any]) -> dict[str, Any]:
        images = request.get("images")
        if not isinstance(images, dict):
            hint = next((hint for key, hint in _PRESET_HINTS.items() if key in request), "")
            raise UserError(f"the request needs `images`, a map with {format_list(self.cameras.values())}{hint}")
        return {str(name): image for name, image in images.items()}

    def _frame(self, name: str, sent_images: dict[str, Any]) -> np.ndarray:
        key = match_camera(name, list(sent_images))
        if key is None:
            raise UserError(f"no image for the camera {name}; got {format_list(sent_images) or 'none':.300}")
        image = sent_images[key]
        if not isinstance(image, np.ndarray) or image.ndim != 3 or not image.size or max(image.shape) > MAX_IMAGE_SIDE:
            raise UserError(f"{name} should be an array with three axes of 1 to {MAX_IMAGE_SIDE} values")
        if image.dtype.kind == "f":
            if not (image.min() >= 0 and image.max() <= 1):
                raise UserError(f"{name} is {image.dtype}, so its values should lie between 0 and 1")
            image = (255 * image).round().astype(np.uint8)
        return self.preset.decode_image(name, image)

    def _seed(self, request: dict[str, Any]) -> Any:
        seed = request.get("seed", self.settings.seed)
        if "noise" not in request:
            return seed
        if str(request["noise"]) != "torch" or not isinstance(seed, int):
            raise UserError('`noise` can only be "torch", and needs a `seed` that is a whole number')
        return TorchSeed(seed)


def _check_robot(preset: type[ServePreset], inputs: Inputs) -> None:
    action_dim = preset.action_dim or inputs.action_dim
    state_dim = inputs.state_dim if preset.state_dim is None else preset.state_dim
    if inputs.action_dim != action_dim or inputs.state_dim not in (0, state_dim):
        raise UserError(
            f"--preset {preset.name} is for {action_dim} action and {state_dim} state values, "
            f"and this model has {inputs.action_dim} and {inputs.state_dim}"
        )
    if inputs.horizon < (preset.action_horizon or 0):
        raise UserError(
            f"--preset {preset.name} sends {preset.action_horizon} actions at a time, and this model gives "
            f"{inputs.horizon}; train with a prepare.horizon of {preset.action_horizon} or more"
        )


def _warn_of_rate(preset: type[ServePreset], inputs: Inputs) -> None:
    if preset.fps and not same_rate(preset.fps, inputs.fps):
        log.warning("the %s client runs at %g Hz; set it to this model's %g", preset.name, preset.fps, inputs.fps)
