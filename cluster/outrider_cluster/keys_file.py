"""The tenants of `--keys-file`, which gateways read again as it changes. No message quotes a key."""

import asyncio
import logging
import re
from pathlib import Path
from typing import Any

from outrider.errors import StartupError
from outrider_cluster.yaml_file import read_entries
from outrider_services.access import DEFAULT_TENANT, Access, ApiKey

logger = logging.getLogger(__name__)

_TENANT_NAME = re.compile(r"[\w.@-]{1,64}")
_PERIOD_S = 2


def read_keys(path: Path, access: Access) -> list[ApiKey]:
    entries = read_entries(path)
    if not entries:  # it must not make an open server
        raise StartupError(f"{path} holds no keys")
    keys: dict[str, ApiKey] = {}
    names = {DEFAULT_TENANT} if access.default_digest else set()
    for entry in entries:
        try:
            own = _parse(entry.name, entry.value)
            if entry.name in names:
                raise ValueError("this tenant already has a key; to give it several, make a list of them")
            if any(key.secret in keys or access.is_reserved(key.secret) for key in own):
                raise ValueError("this key is already another tenant's, or the admin key")
        except ValueError as error:
            raise StartupError(f"{entry.place}: {error}") from None
        names.add(entry.name)
        keys |= {key.secret: key for key in own}
    return list(keys.values())


class KeysFollower:
    """While the file is bad or missing, the last good keys stay."""

    def __init__(self, path: Path, access: Access) -> None:
        self._path = path
        self._access = access
        self.error: str | None = None
        self._version: tuple[int, ...] | None = None

    async def refresh(self) -> None:
        try:
            if keys := await asyncio.to_thread(self._read_if_changed):
                self._access.set_keys(keys)
            self.error = None
        except Exception as error:
            problem = str(error) if isinstance(error, OSError | StartupError) else f"{self._path} cannot be parsed"
            if problem != self.error:
                logger.error("the API keys stay as they were: %s", problem)
            self.error = problem

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_S)
            await self.refresh()

    def _read_if_changed(self) -> list[ApiKey]:
        status = self._path.stat()
        if (version := (status.st_ino, status.st_ctime_ns, status.st_size)) == self._version:
            return []
        keys = read_keys(self._path, self._access)
        self._version = version
        return keys


def _parse(name: str, value: Any) -> list[ApiKey]:
    if not _TENANT_NAME.fullmatch(name):
        raise ValueError("a tenant's name is up to 64 letters, digits and the signs . _ @ -")
    fields = value if isinstance(value, dict) else {"key": value}
    if fields.keys() - {"key", "learn"}:
        raise ValueError("a tenant has only the fields key and learn")
    given, learn = fields.get("key"), fields.get("learn")
    secrets = given if isinstance(given, list) and given else [given]
    if not all(isinstance(key, str) and key.strip() and key.isascii() and key.isprintable() for key in secrets):
        raise ValueError("a key must be printable ASCII text; put it in quotes")
    if "learn" in fields and not isinstance(learn, bool):
        raise ValueError("learn must be true or false")
    return [ApiKey(name, str(secret).strip(), learn) for secret in secrets]
