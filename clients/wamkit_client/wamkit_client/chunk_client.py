"""Asks `wam serve` for whole chunks, from a thread of its own."""

from collections.abc import Mapping
from concurrent.futures import Future, wait
from numbers import Real
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import wire
from .connection import Connection
from .errors import ClientError, ServerLost

DEFAULT_URL = "ws://127.0.0.1:8000"


class ChunkClient:
    """A connection to `wam serve` with no `--preset`. Requests are answered in the order in which they were made.

    Args:
        url: The server's `ws://` or `wss://` address.
        api_key: The server's key. The default is read from `WAM_API_KEY`.
        timeout: The seconds to wait for the connection, and for each chunk.

    Attributes:
        metadata: What the server sent on connecting, such as `cameras` and `action_names`.
        fps: The rate at which the model's actions are meant to be executed.
        horizon: The number of actions in a chunk.
        max_delay: The most actions that the model can continue from. It is 0 without real-time chunking.

    Raises:
        ClientError: The server cannot be reached, refuses the connection, or expects another client.
    """

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None, timeout: float = 30) -> None:
        require_seconds("timeout", timeout)
        self.url = url
        self.timeout = timeout
        self._connection = Connection(url, api_key, timeout)
        self.metadata = self._connection.metadata
        if (preset := self.metadata.get("preset")) != "plain":
            self._connection.abort()
            found = f"has --preset {preset!s:.60}" if preset else "is another server"
            raise ClientError(f"this client needs `wam serve` with no --preset, and {url} {found}")
        self.fps: float = self.metadata["fps"]
        self.horizon: int = self.metadata["action_horizon"]
        self.max_delay: int = self.metadata.get("max_delay", 0)
        self._requests: SimpleQueue[tuple[bytes, Future[np.ndarray]] | None] = SimpleQueue()
        # An executor's thread would keep the robot's program from exiting while the server is silent.
        Thread(target=self._work, name="wamkit_client", daemon=True).start()

    def __enter__(self) -> "ChunkClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self,
        images: Mapping[str, ArrayLike],
        state: ArrayLike | None,
        instruction: str | None,
        prefix: ArrayLike | None = None,
    ) -> Future[np.ndarray]:
        """Sends a request without waiting. The arguments are copied first, so a camera may reuse its buffer.

        Args:
            images: Each camera's whole RGB frame, as uint8 [height, width, 3].
            state: The robot's state in the units of the training data, or None for a model that reads none.
            instruction: What the robot should do, or None for the server's `--prompt`.
            prefix: The actions that the robot executes from this observation on, while it waits, as
                [up to `max_delay`, action size]. The chunk starts with them.

        Returns:
            The future chunk, as float32 [horizon, action size]. Row 0 is for the time of the observation.
        """
        self.require_open()
        if not isinstance(images, Mapping):
            raise ClientError(f"images should be a dict with a frame for each of {self.metadata['cameras']}")
        request: dict[str, Any] = {"images": {camera: _as_frame(frame, camera) for camera, frame in images.items()}}
        if state is not None:
            request["state"] = _as_floats(state, "the state")
        if instruction is not None:
            request["prompt"] = instruction
        if prefix is not None and len(rows := _as_floats(prefix, "the prefix")):
            request |= {"prev_chunk_left_over": rows, "inference_delay": len(rows)}
        chunk: Future[np.ndarray] = Future()
        self._requests.put((wire.pack(request), chunk))
        return chunk

    def result(self, chunk: Future[np.ndarray]) -> np.ndarray:
        """Waits for a `chunk` from `submit`, and returns it.

        Raises:
            ClientError: The server refused the request. If it is gone, or silent for `timeout`, this is a `ServerLost`.
        """
        if not wait([chunk], self.timeout).done:
            self.close()
            raise ServerLost(f"{self.url} has not answered in {self.timeout:g} s")
        return chunk.result()

    def require_open(self) -> None:
        """Raises `ServerLost` if the connection has been closed, by either side."""
        if not self._connection.is_open:
            raise ServerLost(f"lost {self.url}: the connection is closed")

    def close(self) -> None:
        """Closes the connection, without waiting for the server. Requests that are under way fail."""
        self._connection.abort()
        self._requests.put(None)

    def _work(self) -> None:
        for request, chunk in iter(self._requests.get, None):
            if not chunk.set_running_or_notify_cancel():
                continue
            try:
                chunk.set_result(self._checked_actions(self._connection.exchange(request)))
            except Exception as error:
                chunk.set_exception(error)

    def _checked_actions(self, reply: dict[str, Any]) -> np.ndarray:
        actions = _as_floats(reply.get("actions", ()), "the server's actions")
        shape = (self.horizon, self.metadata["action_dim"])
        if actions.shape != shape or not np.isfinite(actions).all():
            raise ClientError(f"{self.url} sent actions that are not {shape[0]} rows of {shape[1]} finite values")
        return actions


def require_seconds(name: str, value: object) -> None:
    """Raises a `ClientError` unless the argument `name` has a `value` above 0."""
    if not (isinstance(value, Real) and float(value) > 0):
        raise ClientError(f"{name} should be a positive number of seconds, not {value!r}")


def _as_frame(frame: ArrayLike, camera: str) -> np.ndarray:
    pixels = np.asarray(frame)
    if pixels.dtype == object:  # OpenCV gives None for a frame that it could not read.
        raise ClientError(f"the frame of the camera {camera} should be an array, not {frame!r:.80}")
    return pixels


def _as_floats(values: ArrayLike, name: str) -> np.ndarray:
    try:
        return np.array(values, np.float32)
    except (TypeError, ValueError):
        raise ClientError(f"{name} should be an array of numbers, not {values!r:.80}") from None
