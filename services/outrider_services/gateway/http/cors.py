"""Lets pages of the listed origins call the routes that the API key opens, and never the admin routes."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

_SHARED = ("/v1/", "/tokenize", "/detokenize", "/health", "/openapi.json")


class ApiCors:
    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._app = app
        self._shared = CORSMiddleware(
            app, origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._shared if scope.get("path", "").startswith(_SHARED) else self._app)(scope, receive, send)
