"""Reads a request's JSON. Each limit is checked before the work that it bounds."""

import asyncio
import codecs
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.requests import Request

from outrider_services.gateway.errors import ApiError
from outrider_services.gateway.http import json_size

MAX_BODY_BYTES = 4 << 20
_SMALL_BODY_BYTES = 32 << 10
# Large bodies are parsed off the event loop, and one at a time, which bounds their memory too.
_PARSER = ThreadPoolExecutor(1, thread_name_prefix="body")
_Body = TypeVar("_Body")


async def read_body(request: Request, parse: Callable[[dict[str, Any]], _Body], *, may_be_empty: bool = False) -> _Body:
    body = await read_bytes(request)
    if may_be_empty and (not body or body.isspace()):
        return parse({})
    return await run_parser(len(body), lambda: parse(load_object(body)))


async def run_parser(num_bytes: int, parse: Callable[[], _Body]) -> _Body:
    """Runs work whose cost grows with the size of some JSON."""
    return parse() if num_bytes <= _SMALL_BODY_BYTES else await asyncio.wrap_future(_PARSER.submit(parse))


async def read_bytes(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytearray:
    encoding = request.headers.get("content-encoding", "").strip()
    if encoding.lower() not in ("", "identity", "utf-8", "utf8"):  # some clients put their charset here
        message = f"the Content-Encoding {encoding[:40]!r} is not supported; send the body uncompressed"
        raise ApiError(415, message, code="unsupported_media_type")
    body = bytearray()
    async for piece in request.stream():
        check_size(len(body) + len(piece), max_bytes)
        body += piece
    return body


def check_size(num_bytes: int, max_bytes: int = MAX_BODY_BYTES) -> None:
    if num_bytes > max_bytes:
        raise ApiError(413, f"the body is larger than {max_bytes >> 20} MiB", code="request_too_large")


def load_object(body: bytearray) -> dict[str, Any]:
    if len(body) > _SMALL_BODY_BYTES and json_size.weigh(body) > json_size.MAX_NUMBERS:
        raise ApiError(400, f"the body holds more than {json_size.describe(json_size.MAX_NUMBERS)}")
    try:
        # Unlike the standard parser, this one rejects NaN, lone surrogates and deep nesting.
        # Its cache of strings is off, since all tenants would share it.
        content = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, _describe_json_error(body, error)) from None
    if not isinstance(content, dict):
        raise ApiError(400, "the body must be a JSON object")
    return content


def _describe_json_error(body: bytearray, error: ValueError) -> str:
    try:
        body.decode()
    except UnicodeDecodeError as bad:
        return f"the body is not UTF-8, from byte {bad.start} on; JSON must be sent as UTF-8"
    if str(error).startswith("recursion limit"):
        return "the body is nested more than 200 deep"
    return f"the body is not valid JSON: {error}"
