"""A server of openpi's protocol, used as a `Policy` is. It sends what the robot's own client would."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from websockets import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from wamkit.configs.errors import UserError
from wamkit.configs.serve import API_KEY
from wamkit.pipeline.inference import wire

SENT_SIZE = (224, 224)


def is_address(name: str) -> bool:
    return name.startswith(("ws://", "wss://"))


class RemotePolicy:
    def __init__(self, url: str, api_key: str | None = None, patience: float = 10) -> None:
        """`patience` is in seconds. openpi's server answers nothing, not even a ping, while it compiles."""
        self.url, key = url, api_key or os.environ.get(API_KEY)
        headers = {"Authorization": f"Api-Key {key}"} if key else None
        try:
            waits: dict[str, Any] = {"open_timeout": patience, "ping_timeout": 2 * patience}
            self._connection = connect(
                url, compression=None, additional_headers=headers, proxy=None, **waits
            ).__enter__()
            self.metadata = wire.unpack(self._connection.recv(timeout=patience))
        except InvalidStatus as error:
            hint = f"; set {API_KEY}" if error.response.status_code == 401 else ""
            raise UserError(f"{url} answers with HTTP {error.response.status_code}{hint}") from None
        except (OSError, ValueError, WebSocketException) as error:
            raise UserError(f"cannot connect to {url} ({error}); is `wam serve` running there, and warm?") from None

    def close(self) -> None:
        self._connection.close()

    def infer(self, message: dict[str, Any]) -> dict[str, Any]:
        try:
            self._connection.send(wire.pack(message))
            answer = self._connection.recv()
        except WebSocketException as error:
            raise UserError(f"lost {self.url}: {error}") from None
        if isinstance(answer, str):
            raise UserError(f"{self.url} answers: {answer}")
        return wire.unpack(answer)

    def act(
        self, images: Mapping[str, np.ndarray], state: np.ndarray | None, instruction: str, seed: int | None = None
    ) -> np.ndarray:
        """`images` go by the names in `metadata["cameras"]`. Actions come in the units of the training data."""
        actions = self.infer(request(self.metadata.get("preset"), images, state, instruction, seed))["actions"]
        if self.metadata.get("converts_gripper"):
            return np.hstack([actions[:, :-1], (1 - actions[:, -1:]) / 2])
        return actions


def request(
    preset: str | None, images: Mapping[str, np.ndarray], state: np.ndarray | None, instruction: str, seed: int | None
) -> dict[str, Any]:
    message: dict[str, Any] = {"images": images, "state": state}
    if preset == "libero":
        message = {f"observation/{name}": _pad(image) for name, image in images.items()}
        message["observation/state"] = state
    elif preset == "aloha":
        message["images"] = {name: _pad(image).transpose(2, 0, 1) for name, image in images.items()}
    return message | {"prompt": instruction} | ({} if seed is None else {"seed": seed})


def _pad(image: np.ndarray) -> np.ndarray:
    padded = np.zeros((*SENT_SIZE, 3), np.uint8)
    picture = padded[wire.picture_box(image.shape[:2], SENT_SIZE)]
    height, width, _ = picture.shape
    picture[:] = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
    return padded
