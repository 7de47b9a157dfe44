"""Protects a server with no key from web pages of other sites.

A web page can make a browser call any address: as a cross-origin request, or by DNS rebinding.
"""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider_services.gateway.errors import ApiError

_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+?)\.?)(?::[0-9]*)?")
_PROXY_HEADERS = re.compile(r"forwarded|via|x-forwarded-.*|x-envoy-.*|.*-(real|client|connecting)-ip")


@dataclass(frozen=True)
class AllowedHosts:
    """What the Host header may say."""

    loopback_only: bool = True
    others: frozenset[str] = frozenset()  # in lower case, or '*'

    def admits(self, request: HTTPConnection) -> bool:
        if not (match := _HOST.fullmatch(request.headers.get("host", "localhost").lower())):
            return False
        name = match["address"] or match["name"]
        if name == "localhost" or not self.others.isdisjoint((name, "*")):
            return True
        try:
            # An IP address cannot be rebound, and behind NAT a server does not know its own.
            return ipaddress.ip_address(name).is_loopback or not self.loopback_only
        except ValueError:
            return False


def is_same_origin(request: HTTPConnection) -> bool:
    host = request.headers.get("host", "").lower()
    return request.headers.get("origin") in (None, f"http://{host}", f"https://{host}")


def is_forwarded(request: HTTPConnection) -> bool:
    """Returns whether a proxy seems to have sent it. Only older versions of nginx show it, by HTTP/1.0."""
    return request.scope.get("http_version") == "1.0" or any(map(_PROXY_HEADERS.fullmatch, request.headers))


class OwnSiteOnly:
    def __init__(self, app: ASGIApp, names: AllowedHosts, origins: Sequence[str]) -> None:
        self._app = app
        self._names = names
        self._origins = frozenset(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._reason_to_reject(HTTPConnection(scope)) if scope["type"] == "http" else None
        await (ApiError(403, reason).response(scope) if reason else self._app)(scope, receive, send)

    def _reason_to_reject(self, request: HTTPConnection) -> str | None:
        if not self._names.admits(request):
            return "a server with no API key answers only at its own host names; add this one to --allowed-hosts"
        if not is_same_origin(request) and self._origins.isdisjoint((request.headers["origin"], "*")):
            return "a server with no API key answers no page of another origin; add this one to --cors-origins"
        return None
