"""Cache scopes. A scope is a tenant's hash, then a cache_salt's. Cached text is shared only within one scope."""

import hashlib

_HASH_BYTES = 32


def name_owner(tenant: str) -> bytes:
    """Returns the owner: the prefix of all of a tenant's scopes."""
    return _hash(tenant)


def name_scope(tenant: str, cache_salt: str | None) -> bytes:
    return name_owner(tenant) + _hash(cache_salt or "")


def owner_of(scope: bytes) -> bytes:
    return scope[:_HASH_BYTES]


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
