"""The API keys: `--api-key`, and the tenants of `--keys-file`. No message quotes a key."""

import re
from pathlib import Path
from typing import Any

from outrider.errors import StartupError
from outrider_cluster.settings import Settings, reveal
from outrider_cluster.yaml_file import read_entries
from outrider_services.access import DEFAULT_TENANT, ApiKey

_TENANT_NAME = re.compile(r"[\w.@-]{1,64}")


def read_keys(settings: Settings) -> list[ApiKey]:
    keys = [ApiKey(DEFAULT_TENANT, secret)] if (secret := reveal(settings.api_key)) else []
    if settings.keys_file:
        _add_tenants(keys, settings.keys_file, reveal(settings.admin_key))
    return keys


def _add_tenants(keys: list[ApiKey], path: Path, admin_key: str | None) -> None:
    entries = read_entries(path)
    if not entries:  # it must not start an open server
        raise StartupError(f"{path} holds no keys")
    for entry in entries:
        try:
            key = _parse(entry.name, entry.value)
            if any(other.tenant == key.tenant for other in keys):
                raise ValueError("this tenant already has a key")
            if key.secret in (admin_key, *(other.secret for other in keys)):
                raise ValueError("this key is already another tenant's, or the admin key")
        except ValueError as error:
            raise StartupError(f"{entry.place}: {error}") from None
        keys.append(key)


def _parse(name: str, value: Any) -> ApiKey:
    if not _TENANT_NAME.fullmatch(name):
        raise ValueError("a tenant's name is up to 64 letters, digits and the signs . _ @ -")
    fields = value if isinstance(value, dict) else {"key": value}
    if fields.keys() - {"key", "learn"}:
        raise ValueError("a tenant has only the fields key and learn")
    secret, learn = fields.get("key"), fields.get("learn")
    if not (isinstance(secret, str) and secret.strip() and secret.isascii() and secret.isprintable()):
        raise ValueError("a key must be printable ASCII text; put it in quotes")
    if "learn" in fields and not isinstance(learn, bool):
        raise ValueError("learn must be true or false")
    return ApiKey(name, secret.strip(), learn)
