"""A WebSocket to any server of openpi's protocol."""

import os
import socket
from contextlib import suppress
from typing import Any

from websockets import InvalidStatus, InvalidURI, WebSocketException
from websockets.protocol import State
from websockets.sync.client import connect

from . import wire
from .errors import ClientError, ServerLost

# The key is read from the environment, since other users of a machine can read a command line.
API_KEY = "WAM_API_KEY"


class Connection:
    """Sends one request at a time, and waits for its reply.

    Args:
        url: The server's `ws://` or `wss://` address.
        api_key: The server's key. The default is read from `WAM_API_KEY`.
        timeout: The seconds to wait for the server to connect, and half of those to wait for a ping. openpi's server
            answers nothing, not even a ping, while it compiles.

    Attributes:
        metadata: What the server sent on connecting.

    Raises:
        ClientError: The server refuses the connection. If it cannot be reached, this is a `ServerLost`.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 10) -> None:
        self.url = url
        key = (api_key or os.environ.get(API_KEY, "")).strip()
        if not (key.isascii() and key.isprintable()):  # The library's own error would quote the key.
            raise ClientError("the API key holds a character that is not printable ASCII")
        headers = {"Authorization": f"Api-Key {key}"} if key else None
        try:
            self._websocket = connect(
                url,
                compression=None,
                additional_headers=headers,
                proxy=None,
                open_timeout=timeout,
                ping_timeout=2 * timeout,
            ).__enter__()
            self.metadata = wire.unpack(self._websocket.recv(timeout=timeout))
        except InvalidStatus as error:
            hint = f"; set {API_KEY}" if error.response.status_code == 401 else ""
            raise ClientError(f"{url} answers with HTTP {error.response.status_code}{hint}") from None
        except InvalidURI:
            raise ClientError(f"{url!r} is not a server's address; write ws://HOST:PORT") from None
        except (OSError, ValueError, WebSocketException) as error:
            raise ServerLost(f"cannot connect to {url} ({error}); is `wam serve` running there, and warm?") from None

    @property
    def is_open(self) -> bool:
        """Whether the connection still stands. A server that closes it is noticed without a request."""
        return self._websocket.state is State.OPEN

    def exchange(self, request: bytes) -> dict[str, Any]:
        """Sends a packed `request`, and returns the reply. A refusal raises a `ClientError`."""
        try:
            self._websocket.send(request)
            reply = self._websocket.recv()
        except WebSocketException as error:
            raise ServerLost(f"lost {self.url}: {error}") from None
        if isinstance(reply, str):
            raise ClientError(f"{self.url} answers: {reply}")
        return wire.unpack(reply)

    def close(self) -> None:
        """Closes the connection, and waits for the server to agree."""
        self._websocket.close()

    def abort(self) -> None:
        """Cuts the connection without waiting for the server, which also ends an `exchange` in another thread."""
        with suppress(OSError):
            self._websocket.socket.shutdown(socket.SHUT_RDWR)
        self.close()
