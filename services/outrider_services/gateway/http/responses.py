"""Sends responses: generated ones for only as long as the client stays connected, and static ones."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outrider_services.gateway.errors import ApiError

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]
_STATIC_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class CancellableResponse(Response):
    """Runs `respond`, and cancels it when the client leaves. Until it sends, it can still raise an ApiError."""

    def __init__(self, respond: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(send))
        del self._respond  # it holds the request's body, which a long reply should not keep alive
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            finished, _ = await asyncio.wait([responding, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            responding.cancel()
            disconnect.cancel()
        if responding in finished:
            responding.result()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def send_json(send: Send, content: bytes) -> None:
    response = Response(content, media_type="application/json")
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body})


async def send_events(
    send: Send,
    events: AsyncIterator[dict[str, Any]],
    *,
    error_event: Callable[[ApiError], dict[str, Any]],
    end: bytes,
) -> None:
    """Sends server-sent events, and then the bytes `end`.

    The status line waits for the first event, so that a rejected request still gets its own status.
    A later error is sent as the event that `error_event` returns.
    """
    first = await anext(events)
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    await _send_event(send, first)
    try:
        async for event in events:
            await _send_event(send, event)
    except ApiError as error:
        await _send_event(send, error_event(error))
    await send({"type": "http.response.body", "body": end})


async def _send_event(send: Send, event: dict[str, Any]) -> None:
    # ASCII only: some clients split lines on U+2028 and U+0085 too.
    data = to_json(event, ensure_ascii=True)
    await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": True})


def serve_static(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    """Returns a route whose content never changes."""

    async def serve() -> Response:
        return Response(content, media_type=media_type, headers=_STATIC_HEADERS)

    return serve
