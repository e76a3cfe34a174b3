"""A client for any server of openpi's protocol. It sends what the robot's own client would send."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from websockets import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from wamkit.configs.errors import UserError
from wamkit.configs.serve import API_KEY
from wamkit.pipeline.inference import wire
from wamkit.pipeline.inference.presets import ServePreset, load_installed_preset, require_client_methods


def is_address(name: str) -> bool:
    """Returns whether `name` is a server's address, as opposed to a model's folder or Hub name."""
    return name.startswith(("ws://", "wss://"))


class RemotePolicy:
    """A connection to a policy server, which can be used like a `Policy`.

    Args:
        url: The server's `ws://` or `wss://` address.
        api_key: The server's key. The default is read from `WAM_API_KEY`.
        timeout: The seconds to wait for the server to connect, and half of those to wait for a ping. openpi's server
            answers nothing, not even a ping, while it compiles.

    Attributes:
        metadata: What the server sent on connecting.

    Raises:
        UserError: The server cannot be reached, or refuses the connection.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 10) -> None:
        self.url = url
        key = api_key or os.environ.get(API_KEY)
        headers = {"Authorization": f"Api-Key {key}"} if key else None
        try:
            self._connection = connect(
                url,
                compression=None,
                additional_headers=headers,
                proxy=None,
                open_timeout=timeout,
                ping_timeout=2 * timeout,
            ).__enter__()
            self.metadata = wire.unpack(self._connection.recv(timeout=timeout))
        except InvalidStatus as error:
            hint = f"; set {API_KEY}" if error.response.status_code == 401 else ""
            raise UserError(f"{url} answers with HTTP {error.response.status_code}{hint}") from None
        except (OSError, ValueError, WebSocketException) as error:
            raise UserError(f"cannot connect to {url} ({error}); is `wam serve` running there, and warm?") from None

    @property
    def max_delay(self) -> int:
        """The longest action prefix that the server takes. It is 0 for a server that does not say."""
        max_delay = self.metadata.get("max_delay")
        return max_delay if isinstance(max_delay, int) else 0

    def close(self) -> None:
        """Closes the connection."""
        self._connection.close()

    def infer(self, message: dict[str, Any]) -> dict[str, Any]:
        """Sends `message` as it is, and returns the reply. A refusal or a lost connection raises a `UserError`."""
        try:
            self._connection.send(wire.pack(message))
            reply = self._connection.recv()
        except WebSocketException as error:
            raise UserError(f"lost {self.url}: {error}") from None
        if isinstance(reply, str):
            raise UserError(f"{self.url} answers: {reply}")
        return wire.unpack(reply)

    def act(
        self, images: Mapping[str, np.ndarray], state: np.ndarray | None, instruction: str, seed: int | None = None
    ) -> np.ndarray:
        """Returns actions as `Policy.act` does, in the units of the training data.

        The cameras in `images` have the names in `metadata["cameras"]`. The server's preset must be installed here.
        """
        reply = self.infer(build_request(self._preset, images, state, instruction, seed))
        return self._preset.decode_reply(reply, self.metadata)

    @cached_property
    def _preset(self) -> type[ServePreset]:
        preset = load_installed_preset(self.metadata.get("preset", "plain"))
        require_client_methods(preset)
        return preset


def build_request(
    preset: type[ServePreset],
    images: Mapping[str, np.ndarray],
    state: np.ndarray | None,
    instruction: str,
    seed: int | None,
) -> dict[str, Any]:
    """Returns the message that the client of `preset` would send for this observation, with the `seed` added."""
    request = preset.encode_request(images, state, instruction)
    return request if seed is None else request | {"seed": seed}
