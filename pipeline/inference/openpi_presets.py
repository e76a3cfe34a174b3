"""The serve presets for openpi's LIBERO and ALOHA clients, which follow what those programs send and expect."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, override

import numpy as np
from PIL import Image

from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.inference.presets import REQUEST_KEYS, ServePreset, has_channels_first, refuse_unknown_keys

log = logging.getLogger(__name__)

SENT_SIZE = (224, 224)  # openpi's clients resize and pad their frames to this size.


class LiberoPreset(ServePreset):
    """openpi's LIBERO client. It sends `observation/NAME` keys, and passes the actions straight to the simulator."""

    name = "libero"
    cameras = ("image", "wrist_image")
    action_dim = 7
    state_dim = 8
    fps = 20

    def __init__(self, spec: ModelSpec, settings: ServeSettings) -> None:
        super().__init__(spec, settings)
        # The paper's data has 1 for open and 0 for closed. Data that reaches −1 has the simulator's own values.
        self._converts_gripper = spec.scaling.absolute_action.min[-1] > -0.5

    @override
    def metadata(self) -> dict[str, Any]:
        return {"converts_gripper": self._converts_gripper}

    @override
    def decode_request(self, message: dict[str, Any]) -> dict[str, Any]:
        return split_images(message, self.settings.cameras or self.cameras)

    @override
    def decode_image(self, camera: str, image: np.ndarray) -> np.ndarray:
        return _to_channels_last(image)

    @override
    def encode_reply(self, actions: np.ndarray) -> dict[str, Any]:
        if self._converts_gripper:
            actions = np.hstack([actions[:, :-1], np.sign(1 - 2 * actions[:, -1:])])
        return {"actions": actions}

    @classmethod
    @override
    def encode_request(cls, images: Mapping[str, np.ndarray], state: np.ndarray | None, prompt: str) -> dict[str, Any]:
        frames = {f"observation/{camera}": resize_with_pad(image) for camera, image in images.items()}
        return {**frames, "observation/state": state, "prompt": prompt}

    @classmethod
    @override
    def decode_reply(cls, reply: dict[str, Any], metadata: dict[str, Any]) -> np.ndarray:
        actions = reply["actions"]
        if metadata.get("converts_gripper"):
            return np.hstack([actions[:, :-1], (1 - actions[:, -1:]) / 2])
        return actions


class PaddedPreset(ServePreset):
    """A client that shrinks its frames and pads them with black. The padding is cut off.

    Attributes:
        camera_size: The height and width of the robot's frames before that, unless `--camera-size` gives others.
    """

    camera_size: ClassVar[tuple[int, int]]

    def __init__(self, spec: ModelSpec, settings: ServeSettings) -> None:
        super().__init__(spec, settings)
        self._warned_cameras: set[str] = set()

    @override
    def decode_image(self, camera: str, image: np.ndarray) -> np.ndarray:
        frame = _remove_padding(_to_channels_last(image), self.settings.camera_size or self.camera_size)
        # The policy refuses bars that are plainly padding. These may belong to a dark scene, so they only warn.
        has_bars = not frame[[0, -1]].any() or not frame[:, [0, -1]].any()
        if has_bars and camera not in self._warned_cameras:
            self._warned_cameras.add(camera)
            log.warning("%s still has black bars, which training never saw; is --camera-size right?", camera)
        return frame


class AlohaPreset(PaddedPreset):
    """openpi's ALOHA client. It sends padded frames with their channels first, and no prompt."""

    name = "aloha"
    cameras = ("cam_high", "cam_left_wrist", "cam_right_wrist", "cam_low")
    camera_size = (480, 640)
    action_dim = 14
    state_dim = 14
    fps = 50

    def __init__(self, spec: ModelSpec, settings: ServeSettings) -> None:
        super().__init__(spec, settings)
        if settings.prompt is None:
            log.warning("openpi's ALOHA client sends no prompt, and will be refused unless you give --prompt")

    @override
    def metadata(self) -> dict[str, Any]:
        return {"reset_pose": list(self.settings.reset_pose)}

    @classmethod
    @override
    def encode_request(cls, images: Mapping[str, np.ndarray], state: np.ndarray | None, prompt: str) -> dict[str, Any]:
        frames = {camera: resize_with_pad(image).transpose(2, 0, 1) for camera, image in images.items()}
        return super().encode_request(frames, state, prompt)


def split_images(message: dict[str, Any], cameras: Iterable[str], other_keys: Iterable[str] = ()) -> dict[str, Any]:
    """Returns `message` with its `observation/CAMERA` frames gathered under `images`.

    Raises:
        UserError: It has a key that is no image, no key of a plain request, and not one of `other_keys`.
    """
    camera_keys = [f"observation/{camera}" for camera in cameras]
    value_keys = [*REQUEST_KEYS, *other_keys]
    images = {}
    request = {}
    for key, value in message.items():
        # An image under another key is a camera that the model does not use.
        is_image = isinstance(value, np.ndarray) and value.ndim == 3 and key not in value_keys
        if is_image or key in camera_keys:
            images[str(key).removeprefix("observation/")] = value
        else:
            request[key] = value
    refuse_unknown_keys(request, [*value_keys, *camera_keys])
    return request | {"images": images}


def picture_box(camera_size: tuple[int, ...], padded_size: tuple[int, ...]) -> tuple[slice, slice]:
    """Returns the rows and columns that openpi's `resize_with_pad` fills with the picture. The rest is black."""
    ratio = max(side / room for side, room in zip(camera_size, padded_size, strict=True))

    def centred(side: int, room: int) -> slice:
        length = max(1, int(side / ratio))
        start = (room - length) // 2
        return slice(start, start + length)

    rows, columns = map(centred, camera_size, padded_size)
    return rows, columns


def _to_channels_last(image: np.ndarray) -> np.ndarray:
    return image.transpose(1, 2, 0) if has_channels_first(image) else image


def resize_with_pad(image: np.ndarray) -> np.ndarray:
    """Returns `image` [height, width, 3] as openpi's clients send it: shrunk, and padded with black to a square."""
    padded = np.zeros((*SENT_SIZE, 3), np.uint8)
    picture = padded[picture_box(image.shape[:2], SENT_SIZE)]
    height, width, _ = picture.shape
    picture[:] = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
    return padded


def _remove_padding(image: np.ndarray, camera_size: tuple[int, int]) -> np.ndarray:
    """Training never saw black bars. Their place is computed, since a dark scene would mislead a search for them."""
    picture = image[picture_box(camera_size, image.shape[:2])]
    cuts_only_black = np.count_nonzero(picture) == np.count_nonzero(image)
    return picture if cuts_only_black else image
