"""Who may call which route, and what may be kept of their requests."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.requests import Request

from outrider_services.errors import ApiError

DEFAULT_TENANT = "default"  # of --api-key, and of everyone on a server with no keys


@dataclass(frozen=True)
class ApiKey:
    tenant: str
    secret: str = field(repr=False)
    learn: bool | None = None  # None: only if no other tenant shares the draft


@dataclass(frozen=True)
class Tenant:
    name: str
    is_logged: bool = True  # its requests train the draft that all tenants share
    may_store: bool = True  # its replies are remembered, as guesses for itself alone


class Access:
    """Holds the keys' digests only, so that no process it is sent to can leak a key."""

    def __init__(self, default_key: str | None, admin_key: str | None, *, loopback_only: bool) -> None:
        self.default_digest = None if default_key is None else _digest(default_key)
        self.admin_digest = None if admin_key is None else _digest(admin_key)
        self.loopback_only = loopback_only
        self.set_keys([])

    def set_keys(self, api_keys: Sequence[ApiKey]) -> None:
        """Replaces every API key but the default one. Requests that are under way go on."""
        grants = {_digest(key.secret): (key.tenant, key.learn) for key in api_keys}
        if self.default_digest:
            grants[self.default_digest] = DEFAULT_TENANT, None
        self.is_shared = len({name for name, _ in grants.values()}) > 1
        # A draft can memorise prompts, and its timing can give them away to whoever shares it.
        self.tenants = {
            digest: Tenant(name, not self.is_shared if learn is None else learn, learn is not False)
            for digest, (name, learn) in grants.items()
        }

    def is_reserved(self, secret: str) -> bool:
        return _digest(secret) in (self.default_digest, self.admin_digest)

    def identify_tenant(self, request: Request) -> Tenant:
        if not self.tenants:
            return Tenant(DEFAULT_TENANT)
        return self.tenants[_match_key(request, list(self.tenants), "API key")]

    def require_admin(self, request: Request) -> None:
        if self.admin_digest is not None:
            _match_key(request, [self.admin_digest], "admin key")
        elif not self.loopback_only:
            raise ApiError(403, "admin routes need --admin-key on a server that listens beyond loopback")
        elif _is_from_another_site(request):
            raise ApiError(
                403, "without --admin-key, admin routes answer only at a loopback name, and to no other site"
            )


def _match_key(request: Request, digests: Sequence[bytes], name: str) -> bytes:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    given = _digest(key.strip())
    if scheme.lower() != "bearer" or not sum(hmac.compare_digest(given, digest) for digest in digests):
        message = f"missing or wrong {name}; send it as 'Authorization: Bearer KEY'"
        raise ApiError(401, message, code="invalid_api_key")
    return given


def _is_from_another_site(request: Request) -> bool:
    """A web page can make a browser call loopback: from its own origin, or by pointing its own name there."""
    host = request.headers.get("host", "localhost")
    try:
        name = urlsplit(f"//{host}").hostname or ""
        is_loopback = name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return True
    return not is_loopback or request.headers.get("origin") not in (None, f"http://{host}")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
