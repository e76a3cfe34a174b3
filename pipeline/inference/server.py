"""The WebSocket side of `wam serve`: who may connect, and one answer for each message."""

import asyncio
import hmac
import ipaddress
import logging
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from http import HTTPStatus
from threading import Thread

from websockets import ConnectionClosed, Request, Response
from websockets.asyncio.server import ServerConnection, serve

from wamkit.client.connection import API_KEY
from wamkit.configs.errors import UserError
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.inference import wire
from wamkit.pipeline.inference.adapter import ClientAdapter
from wamkit.pipeline.inference.batcher import Batcher
from wamkit.pipeline.inference.policy import Policy

log = logging.getLogger(__name__)
# The library logs a traceback for every client that hangs up during its handshake.
_websockets_log = logging.getLogger(f"{__name__}.websockets")
_websockets_log.setLevel(logging.CRITICAL)


class Server:
    """A WebSocket server of openpi's protocol.

    Creating it checks the settings and takes the port, so that a mistake shows before the weights are loaded.

    Args:
        spec: The description of the model that will be served.
        settings: The options of `wam serve`.
        api_key: The key that clients must send. It is required on any address but loopback.

    Attributes:
        url: The address for clients, with the port that was taken.
        metadata: What each client gets when it connects. The caller may add to it.

    Raises:
        UserError: The key is missing, the port is taken, or the model does not fit the preset.
    """

    def __init__(self, spec: ModelSpec, settings: ServeSettings, api_key: str | None = None) -> None:
        host = "127.0.0.1" if settings.host == "localhost" else settings.host
        if not api_key and not _is_loopback(host):
            raise UserError(f"other machines can reach {host}, so set {API_KEY} to a secret and give it to each client")
        self.settings = settings
        self.adapter = ClientAdapter(spec, settings)
        self._api_key = api_key
        self._clients = 0
        self.metadata = dict(self.adapter.metadata)
        self._socket = _bind(host, settings.port)
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"ws://{url_host}:{self._socket.getsockname()[1]}"

    @contextmanager
    def running(self, policy: Policy) -> Iterator[None]:
        """Serves `policy` from other threads during the block. Connections are refused until the policy is warm."""
        self._batcher = Batcher(policy, self.adapter)
        listening: Future[None] = Future()
        stop: Future[None] = Future()
        with self._socket, self._batcher.running():
            self._socket.listen()
            thread = Thread(target=lambda: asyncio.run(self._serve(listening, stop)), daemon=True)
            thread.start()
            try:
                listening.result()
                yield
            finally:
                stop.set_result(None)
                thread.join()

    async def _serve(self, listening: Future[None], stop: Future[None]) -> None:
        async with serve(
            self._handle_client,
            sock=self._socket,
            process_request=self._admit,
            compression=None,
            max_size=self.settings.max_message_mb << 20,
            max_queue=1,
            close_timeout=1,
            logger=_websockets_log,
        ):
            listening.set_result(None)
            await asyncio.wrap_future(stop)

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        """Returns the HTTP response that ends a request, or None to let it become a WebSocket."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if self._api_key:
            sent = "".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
            expected = f"Api-Key {self._api_key}".encode(errors="surrogateescape")
            if not hmac.compare_digest(sent, expected):
                return connection.respond(HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong\n")
        elif "Origin" in request.headers:
            # Any web page may open a WebSocket to loopback.
            return connection.respond(HTTPStatus.FORBIDDEN, f"a client that sends Origin needs {API_KEY}\n")
        if self._clients >= self.settings.max_clients:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "too many clients; raise --max-clients\n")
        return None

    async def _handle_client(self, connection: ServerConnection) -> None:
        self._clients += 1
        try:
            with suppress(ConnectionClosed):
                await connection.send(wire.pack(self.metadata))
                previous: dict[str, float] = {}
                async for data in connection:
                    start = time.perf_counter()
                    await connection.send(await self._reply(data, previous))
                    previous = {"prev_total_ms": 1000 * (time.perf_counter() - start)}
        finally:
            self._clients -= 1

    async def _reply(self, data: bytes | str, timing: dict[str, float]) -> bytes | str:
        """Returns the packed reply to `data`, or an error as text, which openpi's client raises."""
        try:
            reply = await asyncio.wrap_future(self._batcher.submit(data))
            reply["server_timing"] |= timing
            return wire.pack(reply)
        except UserError as error:
            log.warning("refused a request: %.300r", str(error))
            return str(error)[:1000]


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return False


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # With the protocol named, asyncio turns Nagle's algorithm off on each connection.
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise UserError(f"cannot listen on {host}:{port} ({error.strerror}); give another --host or --port") from None
    return bound
