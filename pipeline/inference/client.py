"""A client for any server of openpi's protocol. It sends what the robot's own client would send."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from wamkit.client.connection import Connection
from wamkit.pipeline.inference import wire
from wamkit.pipeline.inference.presets import ServePreset, load_installed_preset, require_client_methods


def is_address(name: str) -> bool:
    """Returns whether `name` is a server's address, as opposed to a model's folder or Hub name."""
    return name.startswith(("ws://", "wss://"))


class RemotePolicy:
    """A connection to a policy server, which can be used like a `Policy`.

    It takes the arguments of the robot client's `Connection`.

    Attributes:
        metadata: What the server sent on connecting.

    Raises:
        UserError: The server cannot be reached, or refuses the connection.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 10) -> None:
        self.url = url
        with wire.as_user_error():
            self._connection = Connection(url, api_key, timeout)
        self.metadata = self._connection.metadata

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
        with wire.as_user_error():
            return self._connection.exchange(wire.pack(message))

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
