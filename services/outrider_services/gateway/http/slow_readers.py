"""Disconnects a client that does not read its reply. It must run where the socket is: in Serve's proxy.

Serve has no back-pressure, so a reply is generated whole whatever the client reads. This bounds how long it is kept.
"""

import asyncio
from collections.abc import Iterator

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PIECE_BYTES = 64 << 10  # the server buffers a piece whole, and waits only before the next
_CHECKS = 60  # that must find a reply waiting for its client


class DropSlowReaders:
    def __init__(self, app: ASGIApp, timeout_seconds: float = 60) -> None:
        """`timeout_seconds` is how long one reply may spend waiting for its client, in all."""
        self._app = app
        self._timeout_seconds = timeout_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client = _TimedClient(receive, send, self._timeout_seconds)
        try:
            return await self._app(scope, client.receive, client.send)
        finally:
            client.stop_checking()


class _TimedClient:
    """Wraps one request's `receive` and `send`. After a timeout, the application sees a disconnect.

    The waiting is sampled, not timed. So a chunk needs no timer, and a pause of this process counts as one check.
    """

    def __init__(self, receive: Receive, send: Send, timeout_seconds: float) -> None:
        self._receive = receive
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._dropped: asyncio.Future[Message] = self._loop.create_future()
        self._sending: asyncio.Timeout | None = None
        self._checks_left, self._period = _CHECKS, timeout_seconds / _CHECKS
        self._timer = self._loop.call_later(self._period, self._check)

    def stop_checking(self) -> None:
        self._timer.cancel()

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
            async with asyncio.timeout(None) as self._sending:
                for piece in _split(message):
                    await self._send(piece)
        except TimeoutError:
            self._dropped.set_result({"type": "http.disconnect"})
        finally:
            self._sending = None

    def _check(self) -> None:
        self._timer = self._loop.call_later(self._period, self._check)
        if self._sending and not self._sending.expired():  # a send that does not wait lets no timer run
            self._checks_left -= 1
            if self._checks_left <= 0:
                self._sending.reschedule(self._loop.time())


def _split(message: Message) -> Iterator[Message]:
    body = message.get("body", b"")
    last = max(0, len(body) - 1) // _PIECE_BYTES * _PIECE_BYTES
    for start in range(0, last, _PIECE_BYTES):
        yield {**message, "body": body[start : start + _PIECE_BYTES], "more_body": True}
    yield {**message, "body": body[last:]} if last else message
