"""Who may call which route."""

import hashlib
import hmac
from dataclasses import dataclass, field

from starlette.requests import Request

from outrider_services.errors import ApiError


@dataclass(frozen=True)
class Access:
    """Holds the keys' digests only, so that no process it is sent to can leak a key."""

    api_digest: bytes | None = field(repr=False)
    admin_digest: bytes | None = field(repr=False)
    loopback_only: bool

    @classmethod
    def from_keys(cls, api_key: str | None, admin_key: str | None, *, loopback_only: bool) -> "Access":
        return cls(
            None if api_key is None else _digest(api_key),
            None if admin_key is None else _digest(admin_key),
            loopback_only,
        )

    def identify_tenant(self, request: Request) -> str:
        """The name under which the caller's cached prefixes are kept."""
        if self.api_digest is None:
            return ""
        _check_key(request, self.api_digest, "API key")
        return self.api_digest.hex()[:12]

    def require_admin(self, request: Request) -> None:
        if self.admin_digest is not None:
            _check_key(request, self.admin_digest, "admin key")
        elif not self.loopback_only:
            raise ApiError(403, "admin routes need --admin-key on a server that listens beyond loopback")


def _check_key(request: Request, digest: bytes, name: str) -> None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key.strip()), digest):
        message = f"missing or wrong {name}; send it as 'Authorization: Bearer KEY'"
        raise ApiError(401, message, code="invalid_api_key")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
