"""Gives a control loop one action for each tick, while the next chunk is computed."""

import logging
import math
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .chunk_client import DEFAULT_URL, ChunkClient, require_seconds
from .errors import ClientError, OutOfActions

log = logging.getLogger(__name__)

DELAYS_KEPT = 20
DELAYS_NEEDED = 5  # Fewer than these say little about the slowest reply.
RATE_TICKS = 50  # The loop's rate is checked once, over this many ticks.
RATE_TOLERANCE = 0.1


class _Request(NamedTuple):
    chunk: Future[np.ndarray]
    tick: int  # The tick of the observation, and so of the chunk's first row.
    time: float  # of that tick
    prefix_length: int


class RobotClient:
    """Drives one robot from `wam serve`. Call `start` with the robot at rest, and then `step` at the rate `fps`.

    Use it from one thread, and in a `with` block or with `close`.

    Args:
        url: The server's `ws://` or `wss://` address.
        api_key: The server's key. The default is read from `WAM_API_KEY`.
        replan: The ticks from one observation that is sent to the next. It asks sooner if the delay calls for that.
        max_pause: The seconds by which the loop may fall behind a chunk's times, before its actions are stale.
        timeout: The seconds to wait for the connection, and in `start`.

    Attributes:
        metadata: What the server sent on connecting, such as `cameras` and `action_names`.
        fps: The rate at which to call `step`.
        delays: The ticks that each of the latest chunks took to arrive.
        unjoined_chunks: How many chunks did not continue the actions before them, so that the robot may have jumped.

    Raises:
        ClientError: An argument is wrong, or the server cannot be used.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        api_key: str | None = None,
        *,
        replan: int = 10,
        max_pause: float = 0.5,
        timeout: float = 30,
    ) -> None:
        if not (isinstance(replan, (int, np.integer)) and replan >= 1):
            raise ClientError(f"replan should be at least 1 tick, as an int, not {replan!r}")
        require_seconds("max_pause", max_pause)
        self._server = ChunkClient(url, api_key, timeout)
        self._replan = replan
        self._max_pause = max_pause
        self.metadata = self._server.metadata
        self.fps = self._server.fps
        self.delays: deque[int] = deque(maxlen=DELAYS_KEPT)
        self.unjoined_chunks = 0
        self._instruction: str | None = None
        self._tick = 0
        self._first_tick_time = 0.0
        self._plan_time = 0.0  # When the first row of the plan's chunk was due.
        self._plan: np.ndarray = np.empty((0, 0), np.float32)  # The actions from this tick on.
        self._request: _Request | None = None
        self._spare: _Request | None = None  # An answered request whose chunk would not join the plan.

    def __enter__(self) -> "RobotClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def actions_left(self) -> int:
        """The number of ticks that have an action already."""
        return len(self._plan)

    def start(self, images: Mapping[str, ArrayLike], state: ArrayLike | None, instruction: str | None = None) -> None:
        """Drops any planned actions, and waits for a first chunk. Call it for each episode or new instruction.

        Args:
            images: Each camera's whole RGB frame, as uint8 [height, width, 3].
            state: The robot's state in the units of the training data, or None for a model that reads none.
            instruction: What the robot should do. The default is the server's `--prompt`.

        Raises:
            ClientError: The server refused the request. If it is gone or silent, this is a `ServerLost`.
        """
        self._drop_plan()
        # This call is not timed, since the server may have to encode the instruction first.
        self._plan = self._server.result(self._server.submit(images, state, instruction))
        self._instruction = instruction
        self._tick = 0
        self._plan_time = monotonic()

    def step(self, images: Mapping[str, ArrayLike], state: ArrayLike | None) -> np.ndarray:
        """Returns this tick's action as float32 [action size], without waiting. It takes what `start` takes.

        After an error, the planned actions are dropped, and there are none until the next `start`.

        Raises:
            OutOfActions: The next chunk is too late, or the loop has paused. Stop the robot, and call `start`.
            ServerLost: The connection has closed. Stop the robot, and make a new client.
            ClientError: The server refused an observation.
        """
        try:
            self._server.require_open()
            self._require_started()
            self._check_rate()
            if self._request and self._request.chunk.done():
                self._receive(self._request)
            if self._spare and not self.actions_left:
                self._follow(self._spare)  # A jump is better than a stop.
            self._require_action()
            self._require_fresh()
            if self._request is None and self._is_time_to_ask():
                self._ask(images, state)
        except ClientError:
            self._drop_plan()
            raise
        action = self._plan[0].copy()
        self._plan = self._plan[1:]
        self._tick += 1
        return action

    def close(self) -> None:
        """Closes the connection, without waiting for the server."""
        self._drop_plan()
        self._server.close()

    @property
    def _row(self) -> int:
        """This tick's row in the plan's chunk."""
        return self._server.horizon - self.actions_left

    def _drop_plan(self) -> None:
        self._plan = self._plan[:0]
        self._request = None
        self._spare = None

    def _require_started(self) -> None:
        if not self.actions_left and self._request is None:
            raise OutOfActions("no actions are planned; call start() with the robot at rest")

    def _require_action(self) -> None:
        if self._request and not self.actions_left:
            waited = self._tick - self._request.tick
            self.delays.append(waited + 1)  # The least that it would have taken. The next start then asks sooner.
            raise OutOfActions(
                f"the actions ran out, since {self._server.url} has not answered in {waited} ticks "
                f"({waited / self.fps:.2f} s); stop the robot, and call start()"
            )

    def _require_fresh(self) -> None:
        # One pause and many slow ticks add up alike.
        late = monotonic() - self._plan_time - self._row / self.fps
        if late > self._max_pause:
            raise OutOfActions(
                f"the loop is {late:.2f} s behind, which is over max_pause, so the planned actions are stale; "
                "call start()"
            )

    def _check_rate(self) -> None:
        now = monotonic()
        if self._tick == 0:
            self._first_tick_time = now
        elif self._tick == RATE_TICKS:
            seconds = now - self._first_tick_time
            if not math.isclose(seconds, RATE_TICKS / self.fps, rel_tol=RATE_TOLERANCE):
                log.warning(
                    "%d ticks took %.2f s, and this model's actions are for %g Hz", RATE_TICKS, seconds, self.fps
                )

    def _expected_delay(self) -> int:
        """Returns the ticks to allow for the next reply. Until that has been measured, it assumes the worst."""
        if len(self.delays) < DELAYS_NEEDED:
            return max([self._server.horizon // 2, self._server.max_delay, *self.delays])
        return max(self.delays) + 1

    def _is_time_to_ask(self) -> bool:
        # Twice the delay leaves room for a reply that is slower than any so far.
        return self._row >= self._replan or self.actions_left <= 2 * self._expected_delay()

    def _ask(self, images: Mapping[str, ArrayLike], state: ArrayLike | None) -> None:
        prefix = self._plan[: min(self._expected_delay(), self._server.max_delay)]
        chunk = self._server.submit(images, state, self._instruction, prefix)
        self._request = _Request(chunk, self._tick, monotonic(), len(prefix))

    def _receive(self, request: _Request) -> None:
        chunk = request.chunk.result()
        delay = self._tick - request.tick
        if delay >= len(chunk):
            return  # Every row is for a tick that has passed.
        self._request = None
        self.delays.append(delay)
        if request.prefix_length < delay <= self._server.max_delay <= self.actions_left:
            self._spare = request  # There is time to ask again with a longer prefix, which spares the robot a jump.
        else:
            self._follow(request)

    def _follow(self, request: _Request) -> None:
        """Makes the rest of an answered request's chunk the plan."""
        delay = self._tick - request.tick
        if delay > request.prefix_length:
            self._count_unjoined(delay)
        self._plan = request.chunk.result()[delay:]
        self._plan_time = request.time
        self._spare = None

    def _count_unjoined(self, delay: int) -> None:
        self.unjoined_chunks += 1
        if self.unjoined_chunks == 1:
            log.warning(
                "a chunk took %d ticks and does not continue the actions before it, so the robot may jump; "
                "this model has model.max_delay=%d",
                delay,
                self._server.max_delay,
            )
