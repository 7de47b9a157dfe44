"""Turns an uploaded file into requests. The reader runs in a process, since a thread would share the streams' GIL."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from starlette.requests import Request

from outrider_services.gateway.admin.schemas import MAX_WARM_ROWS, WarmQuery
from outrider_services.gateway.errors import ApiError
from outrider_services.gateway.http.request_body import check_size, read_bytes

MAX_UPLOAD_BYTES = 32 << 20
_READER = "outrider_services.tools.read_upload"
_TIMEOUT_S = 60
_WAITER = ThreadPoolExecutor(1, thread_name_prefix="upload")  # so that one reader runs at a time


class UploadedRow(NamedTuple):
    line: int
    is_chat: bool
    body: bytes  # JSON, which is parsed when the row's turn comes


class Upload(NamedTuple):
    rows: list[UploadedRow]
    warnings: list[str]


async def read_upload(request: Request, query: WarmQuery) -> Upload:
    if (announced := request.headers.get("content-length", "")).isdecimal():
        check_size(int(announced), MAX_UPLOAD_BYTES)
    # A form's boundaries and headers would pass for prompts.
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        message = "send the file itself as the body, as curl's --data-binary does, and not in a form"
        raise ApiError(415, message, code="unsupported_media_type")
    content = await read_bytes(request, MAX_UPLOAD_BYTES)
    return await asyncio.wrap_future(_WAITER.submit(_run_reader, content, query))


def _run_reader(content: bytearray, query: WarmQuery) -> Upload:
    options = json.dumps({"name": query.name, "skip": query.skip, "limit": query.limit, "max_rows": MAX_WARM_ROWS})
    command, sent = [sys.executable, "-P", "-m", _READER], f"{options}\n".encode() + content
    try:
        output = subprocess.run(command, input=sent, stdout=subprocess.PIPE, timeout=_TIMEOUT_S, check=True).stdout
    except subprocess.TimeoutExpired:
        raise ApiError(408, f"{query.name} was not read within {_TIMEOUT_S} s; give a limit, or split it") from None
    *lines, last = output.splitlines()
    if error := (outcome := json.loads(last)).get("error"):
        raise ApiError(400, error)
    parts = (line.split(b" ", 2) for line in lines)
    return Upload([UploadedRow(int(line), kind == b"chat", body) for line, kind, body in parts], outcome["warnings"])
