"""Cache scopes. A scope is a tenant's hash, then a cache_salt's. Cached text is shared only within one scope."""

import hashlib

_HASH_BYTES = 32


def name_owner(tenant: str) -> bytes:
    """Returns the owner: the prefix of all of a tenant's scopes."""
    return _hash(tenant)


def name_scope(tenant: str, cache_salt: str | None) -> bytes:
    """The log stores the salt's digest. It covers the tenant too, so it shows no link between two tenants' salts."""
    owner = name_owner(tenant)
    return owner + _hash(owner.hex() + (cache_salt or ""))


def restore_scope(tenant: str, salt_digest: bytes) -> bytes:
    return name_owner(tenant) + salt_digest


def owner_of(scope: bytes) -> bytes:
    return scope[:_HASH_BYTES]


def salt_digest_of(scope: bytes) -> bytes:
    return scope[_HASH_BYTES:]


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
