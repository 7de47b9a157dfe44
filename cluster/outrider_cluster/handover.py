"""Moves clients from one Ray cluster to the next during a KubeRay upgrade. It runs in Serve's proxy.

The chart's Service selects the ready gateway pods of every cluster. KubeRay's own Service reaches only the active
cluster. So a gateway pod stands by, and is not ready, while another cluster is healthy at KubeRay's Service.
"""

import asyncio
import math
import time
from contextlib import suppress

import httpx
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADER = "x-ray-cluster"
_PROBE_QUERY = b"active"


class Handover:
    def __init__(
        self,
        app: ASGIApp,
        cluster: str,
        service: str,
        period_seconds: float = 1,
        timeout_seconds: float = 2,
        patience_seconds: float = 20,
    ) -> None:
        """`service` is the HOST:PORT of KubeRay's Service, which is asked at most once a period."""
        self._app = app
        self._cluster = cluster
        self._service = service
        self._period_seconds = period_seconds
        self._timeout_seconds = timeout_seconds
        self._patience_seconds = patience_seconds
        self._asked_at = self._answered_at = -math.inf
        self._stands_by = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_health = scope["path"] == "/health"
        if is_health and scope["query_string"] == _PROBE_QUERY:
            await self._refresh()
            if self._stands_by:
                return await PlainTextResponse("another Ray cluster is the active one", 503)(scope, receive, send)
        headers = [(_HEADER.encode(), self._cluster.encode())] if is_health else []
        if self._stands_by:  # a Service moves only new connections
            headers.append((b"connection", b"close"))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *headers]}
            await send(message)

        return await self._app(scope, receive, send_with_headers if headers else send)

    async def _refresh(self) -> None:
        if time.monotonic() < self._asked_at + self._period_seconds:
            return
        self._asked_at = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout_seconds):
                self._stands_by = await self._is_another_healthy()
            self._answered_at = time.monotonic()
        except TimeoutError:
            # One slow answer says nothing new. But a proxy whose cluster has lost its gateways never answers.
            if time.monotonic() > self._answered_at + self._patience_seconds:
                self._stands_by = False

    async def _is_another_healthy(self) -> bool:
        """False if nothing answers, as before KubeRay has made any cluster active."""
        # The request holds no secret, and the certificate is not for this name. A new connection sees a switch.
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=None) as client:
            for scheme in ("http", "https"):  # the upgrade may be the one that turns TLS on or off
                with suppress(httpx.TransportError):
                    response = await client.get(f"{scheme}://{self._service}/health")
                    return response.is_success and response.headers.get(_HEADER) != self._cluster
        return False
