"""Reads a request's JSON, and sends a reply for only as long as the client stays."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outrider_services.errors import ApiError

MAX_BODY_BYTES = 4 << 20
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


async def read_json_object(request: Request, *, may_be_empty: bool = False) -> dict[str, Any]:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", code="request_too_large")
    if may_be_empty and not body.strip():
        return {}
    try:
        # Unlike the standard parser, this one refuses NaN, lone surrogates and deep nesting.
        content = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ApiError(400, "the body must be a JSON object")
    return content


class CancellableResponse(Response):
    """Runs `respond`, and cancels it when the client leaves. Until it sends, it can still raise an ApiError."""

    def __init__(self, respond: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(send))
        watching = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            finished, _ = await asyncio.wait([responding, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            responding.cancel()
            watching.cancel()
        if responding in finished:
            responding.result()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def send_json(send: Send, content: dict[str, Any]) -> None:
    response = Response(to_json(content), media_type="application/json")
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body})


async def send_events(send: Send, events: AsyncIterator[dict[str, Any]]) -> None:
    """Server-sent events. The status line waits for the first one, so that a refusal still gets its own status."""
    first = await anext(events)
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    await _send_event(send, first)
    try:
        async for event in events:
            await _send_event(send, event)
    except ApiError as error:
        await _send_event(send, error.body())
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _send_event(send: Send, event: dict[str, Any]) -> None:
    # ASCII only: some clients split lines on U+2028 and U+0085 too.
    data = to_json(event, ensure_ascii=True)
    await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": True})
