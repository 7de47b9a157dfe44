"""A node's metrics port, which answers for the replicas on that node and makes no Ray call.

Every process that has metrics listens on the port at once, so it stays open while replicas come and go. Whichever gets
a scrape reads each replica's own metrics from a Unix socket. The sockets have abstract names, which need no disk, end
with their process, and are shared by exactly the processes that share the port.
"""

import asyncio
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from outrider_services.gateway.metrics import exposition

_MAX_REPLICAS = 256  # on a node
_MAX_CONNECTIONS = 32  # the port needs no key, and each takes a thread and a descriptor in a process that serves
_TIMEOUT_S = 5  # for all of them together; Prometheus waits for 10
_END = b"# EOF\n"  # tells a whole answer from that of a replica that died in the middle


class NodeServer(ThreadingTCPServer):
    """Serves /metrics on threads of its own, until `stop`."""

    allow_reuse_address = allow_reuse_port = daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise OSError(f"cannot serve metrics on port {port} of {host}: {error.strerror}") from error
        self._names = _name_sockets(host, port)
        self._answer = (-float("inf"), b"")
        self._scraping = threading.Lock()
        self._connections: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, name="metrics", daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._connections.add(request)
        return len(self._connections) <= _MAX_CONNECTIONS

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def scrape(self) -> bytes:
        with self._scraping:
            if time.monotonic() > self._answer[0] + exposition.LIFETIME_S:
                text = exposition.render(_read_replicas(self._names))
                self._answer = time.monotonic(), text
            return self._answer[1]


class _Handler(BaseHTTPRequestHandler):
    server: NodeServer
    protocol_version = "HTTP/1.1"  # Prometheus then stays with a process that answers, and avoids a frozen one
    timeout = 120

    def handle(self) -> None:
        with suppress(OSError):  # the client has left
            super().handle()

    def do_GET(self) -> None:
        is_found = self.path.partition("?")[0] == "/metrics"
        body = self.server.scrape() if is_found else b"this port serves only /metrics\n"
        self.send_response(200 if is_found else 404)
        self.send_header("Content-Type", exposition.CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """A scrape gets no line in the log."""


async def serve_replica(host: str, port: int, read: Callable[[], Awaitable[bytes | None]]) -> None:
    """Adds a replica to the node's port, until it is cancelled. `read` returns its metrics, or None for none."""

    async def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write((await read() or b"") + _END)

    server = NodeServer(host, port)
    try:
        async with await asyncio.start_unix_server(answer, sock=_bind_free(_name_sockets(host, port))) as own:
            await own.serve_forever()
    finally:
        await asyncio.to_thread(server.stop)


def _name_sockets(host: str, port: int) -> list[str]:
    return [f"\0outrider-metrics/{host}/{port}/{index}" for index in range(_MAX_REPLICAS)]


def _bind_free(names: list[str]) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    for name in names:
        with suppress(OSError):
            listener.bind(name)
            return listener
    listener.close()
    raise OSError(f"a node's metrics port needs Linux, and serves at most {len(names)} replicas")


def _read_replicas(names: list[str]) -> Iterator[Metric]:
    """Connects to all before it reads any, so that a frozen replica hides no other."""
    with ExitStack() as stack:
        connections = [stack.enter_context(connection) for connection in map(_connect, names) if connection]
        deadline = time.monotonic() + _TIMEOUT_S
        for connection in connections:
            connection.settimeout(max(0.01, deadline - time.monotonic()))
            with suppress(OSError, ValueError), connection.makefile("rb") as stream:
                if (text := stream.read()).endswith(_END):
                    yield from text_string_to_metric_families(text.decode())


def _connect(name: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)  # a frozen replica's backlog may be full
    if connection.connect_ex(name) == 0:
        return connection
    connection.close()
    return None
