"""Disconnects a client that does not read its reply. It must run where the socket is: in Serve's proxy.

Serve has no back-pressure, so a reply is generated whole whatever the client reads. This bounds how long it is kept.
"""

import asyncio
from collections.abc import Iterator

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider_services.rpc.timeout import PeerTimeout

_PIECE_BYTES = 64 << 10  # the server buffers a piece whole, and waits only before the next


class DropSlowReaders:
    def __init__(self, app: ASGIApp, timeout_seconds: float = 60) -> None:
        """`timeout_seconds` is how long one reply may spend waiting for its client, in all."""
        self._app = app
        self._timeout_seconds = timeout_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client = _TimedClient(receive, send, self._timeout_seconds)
        return await self._app(scope, client.receive, client.send)


class _TimedClient:
    """Wraps one request's `receive` and `send`. After a timeout, the application sees a disconnect."""

    def __init__(self, receive: Receive, send: Send, timeout_seconds: float) -> None:
        self._receive = receive
        self._send = send
        self._timeout = PeerTimeout(timeout_seconds)
        self._dropped: asyncio.Future[Message] = asyncio.get_running_loop().create_future()

    async def receive(self) -> Message:
        receiving = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([receiving, self._dropped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            receiving.cancel()
        return (self._dropped if self._dropped.done() else receiving).result()

    async def send(self, message: Message) -> None:
        if self._dropped.done():
            return
        try:
            async with self._timeout.waiting():
                for piece in _split(message):
                    await self._send(piece)
        except TimeoutError:
            self._dropped.set_result({"type": "http.disconnect"})


def _split(message: Message) -> Iterator[Message]:
    body = message.get("body", b"")
    last = max(0, len(body) - 1) // _PIECE_BYTES * _PIECE_BYTES
    for start in range(0, last, _PIECE_BYTES):
        yield {**message, "body": body[start : start + _PIECE_BYTES], "more_body": True}
    yield {**message, "body": body[last:]} if last else message
