"""A relay on loopback that can hold requests back, to make a nearby S3 server as slow as a distant one."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from wamkit.configs.errors import UserError

ENDPOINT = "AWS_ENDPOINT_URL"


@contextmanager
def relay(endpoint: str, hold: Callable[[bytes], None]) -> Iterator[str]:
    """Yields an address that leads to `endpoint`. Each piece of a request is passed on once `hold` has returned."""
    target = urlsplit(endpoint)

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((target.hostname, target.port or 80)) as upstream:
                threading.Thread(target=_copy, args=(self.request, upstream, hold), daemon=True).start()
                _copy(upstream, self.request, lambda _: None)

    class RelayServer(ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 512

    with RelayServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextmanager
def delayed_s3(seconds: float) -> Iterator[None]:
    """Adds `seconds` to each S3 request of the processes that are started in the block."""
    endpoint = os.environ.get(ENDPOINT, "")
    if urlsplit(endpoint).scheme != "http":
        raise UserError(f"latency can be added only to an S3 server that {ENDPOINT} names as http://HOST:PORT")
    with relay(endpoint, lambda _: time.sleep(seconds)) as address:
        os.environ[ENDPOINT] = address
        try:
            yield
        finally:
            os.environ[ENDPOINT] = endpoint


def _copy(source: socket.socket, sink: socket.socket, hold: Callable[[bytes], None]) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            hold(data)
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
