"""Serve presets, which translate between a robot client's messages and the server's plain form.

Evaluation workers import this module, so it must not import torch.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from wamkit.configs.errors import UserError, suggest
from wamkit.configs.extensions import ExtensionPoint
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.names import require_own_name

# These bypass a preset's `decode_request`, so that one which builds a new request cannot drop them.
SHARED_KEYS = ("seed", "noise", "prev_chunk_left_over", "inference_delay")
REQUEST_KEYS = ("state", "observation/state", "prompt", *SHARED_KEYS)  # A request has these besides its images.
_BUILT_IN_NAMES = ("plain", "libero", "aloha", "droid")


class ServePreset:
    """Describes one kind of robot client to `wam serve`. A subclass sets `name` and overrides what differs.

    The server works on plain requests, `{"images": {camera: frame}, "state": vector, "prompt": text}`, and on actions,
    all in the units of the training data. Three instance methods translate from and to the client's messages. Two class
    methods do the reverse, so that `wam eval` and `wam replay` can stand in for the client. `decode_request` never sees
    the `SHARED_KEYS`, which all clients send under the same names.

    Args:
        spec: The description of the served model. It is kept as `self.spec`.
        settings: The options of `wam serve`. They are kept as `self.settings`.

    Attributes:
        name: What the server's metadata calls the preset. It cannot be the name of a built-in one.
        cameras: The cameras in a decoded request, if they are fixed. The model's cameras are matched to them by name.
        action_dim: The robot's action size. If it is set, a model of another size is refused.
        state_dim: The robot's state size, in the same way. A model that reads no state always fits.
        action_horizon: The number of steps that the client takes at a time. If it is set, each chunk is cut to it, and
            a model of shorter chunks is refused.
        fps: The client's control rate. If it is set, a model of another rate gets a warning.
    """

    name: ClassVar[str]
    cameras: ClassVar[Sequence[str]] = ()
    action_dim: ClassVar[int | None] = None
    state_dim: ClassVar[int | None] = None
    action_horizon: ClassVar[int | None] = None
    fps: ClassVar[float | None] = None

    def __init__(self, spec: ModelSpec, settings: ServeSettings) -> None:
        self.spec = spec
        self.settings = settings

    def metadata(self) -> dict[str, Any]:
        """Returns further entries for the metadata that the server sends to each client when it connects."""
        return {}

    def decode_request(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns the plain request for a client's `message`. The server checks the result.

        Raises:
            UserError: The message is wrong. Only the client that sent it gets the error.
        """
        return message

    def decode_image(self, camera: str, image: np.ndarray) -> np.ndarray:
        """Returns the frame, as [height, width, 3], for an `image` of a `camera` that the model reads.

        The image has three axes, and floats have already become uint8.
        """
        if has_channels_first(image):
            raise UserError(f"{camera} has its channels first; openpi's ALOHA client needs --preset aloha")
        return image

    def encode_reply(self, actions: np.ndarray) -> dict[str, Any]:
        """Returns the message for the client, given the policy's `actions` as float32 [steps, action size]."""
        return {"actions": actions}

    def decode_prefix(self, rows: np.ndarray, metadata: dict[str, Any]) -> np.ndarray:
        """Returns a client's `prev_chunk_left_over` in the units of the training data.

        The default suits a preset whose replies have the key `actions`, and whose `decode_reply` reverses them.

        Args:
            rows: Some of the actions of an earlier reply, as `encode_reply` gave them.
            metadata: What the server sent when the client connected.

        Raises:
            UserError: The preset changes actions, and this default cannot change them back.
        """
        preset = type(self)
        if _inheritance_depth(preset, "decode_reply") <= _inheritance_depth(preset, "encode_reply"):
            with suppress(KeyError):
                return self.decode_reply({"actions": rows}, metadata)
        raise UserError(f"{preset.__name__} defines encode_reply, so prev_chunk_left_over needs its decode_prefix too")

    @classmethod
    def encode_request(cls, images: Mapping[str, np.ndarray], state: np.ndarray | None, prompt: str) -> dict[str, Any]:
        """Returns the message that the client would send. It is the reverse of `decode_request` and `decode_image`.

        Args:
            images: Each camera's frame, as uint8 [height, width, 3].
            state: The robot's state in the units of the training data, or None.
            prompt: The instruction.
        """
        return {"images": images, "state": state, "prompt": prompt}

    @classmethod
    def decode_reply(cls, reply: dict[str, Any], metadata: dict[str, Any]) -> np.ndarray:
        """Returns the actions in the units of the training data. It is the reverse of `encode_reply`.

        Args:
            reply: The server's message.
            metadata: What the server sent when the client connected.
        """
        return reply["actions"]


class PlainPreset(ServePreset):
    """The default preset, whose clients send plain requests."""

    name = "plain"


SERVE_PRESETS: ExtensionPoint[ServePreset] = ExtensionPoint("wamkit.serve_presets", ServePreset)


def load_preset(name: str, setting: str = "--preset") -> type[ServePreset]:
    """Returns the preset that the user chose as `name` with `setting`. Never pass a name that a server sent."""
    preset = SERVE_PRESETS.load(name, setting)
    require_own_name(preset, _BUILT_IN_NAMES)
    # A client finds the preset by the name in the server's metadata.
    if ":" not in name and preset.name != name:
        raise UserError(f"the preset {preset.name} is registered as {name}; give its entry point the same name")
    return preset


def load_installed_preset(name: object) -> type[ServePreset]:
    """Returns the installed preset whose `name` a server sent. It never imports a module that the server chose."""
    if not isinstance(name, str) or ":" in name or name not in SERVE_PRESETS.names():
        raise UserError(
            f"the server has the preset {name!r:.80}, which is not installed here; "
            f"install a package that registers it as an entry point in {SERVE_PRESETS.group}"
        )
    return load_preset(name)


def require_client_methods(preset: type[ServePreset]) -> None:
    """Raises a `UserError` if `preset` changes a message without the reverse, which could give wrong units unseen."""
    for server_method, client_method in (("decode_request", "encode_request"), ("encode_reply", "decode_reply")):
        if _inheritance_depth(preset, server_method) < _inheritance_depth(preset, client_method):
            raise UserError(
                f"{preset.__name__} defines {server_method}, so `wam eval` and `wam replay` need it to define "
                f"the class method {client_method} too"
            )


def refuse_unknown_keys(keys: Iterable[object], known: Sequence[str]) -> None:
    """Raises a `UserError` if one of a request's `keys` is not `known`, since it may be a misspelt setting."""
    for key in keys:
        if key not in known:
            name = f"{key!s:.60}"
            raise UserError(f"the request has the unknown key `{name}`; {suggest(name, known)}")


def has_channels_first(image: np.ndarray) -> bool:
    """Returns whether `image` is laid out as [3, height, width]."""
    return image.shape[0] == 3 and image.shape[2] != 3


def _inheritance_depth(preset: type, method: str) -> int:
    return next(depth for depth, base in enumerate(preset.__mro__) if method in vars(base))
