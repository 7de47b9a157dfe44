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


@dataclass(frozen=True)
class Access:
    """Holds the keys' digests only, so that no process it is sent to can leak a key."""

    tenants: dict[bytes, Tenant] = field(repr=False)
    admin_digest: bytes | None = field(repr=False)
    loopback_only: bool

    @classmethod
    def from_keys(cls, api_keys: Sequence[ApiKey], admin_key: str | None, *, loopback_only: bool) -> "Access":
        # A draft can memorise prompts, and its timing can give them away to whoever shares it.
        is_alone = len({key.tenant for key in api_keys}) == 1
        tenants = {
            _digest(key.secret): Tenant(
                key.tenant, is_alone if key.learn is None else key.learn, key.learn is not False
            )
            for key in api_keys
        }
        return cls(tenants, None if admin_key is None else _digest(admin_key), loopback_only)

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
