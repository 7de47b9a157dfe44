"""Whose text a cached thing came from. Only requests of the same scope may meet it."""

import hashlib

_DIGEST_BYTES = 32


def name_owner(tenant: str) -> bytes:
    """What all of a tenant's scopes start with."""
    return _digest(tenant)


def name_scope(tenant: str, cache_salt: str | None) -> bytes:
    return name_owner(tenant) + _digest(cache_salt or "")


def owner_of(scope: bytes) -> bytes:
    return scope[:_DIGEST_BYTES]


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
