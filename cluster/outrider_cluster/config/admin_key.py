"""The admin key that a server makes for itself, when it was given none."""

import os
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

from outrider_services.gateway.auth import Access
from outrider_services.tools.admin_client.local_key import read_key


@dataclass(frozen=True)
class StoredKey:
    path: Path
    error: str | None = None  # why the admin routes stay closed


def use_stored_key(state_dir: Path, access: Access) -> StoredKey:
    """Gives `access` the state folder's key, creating it if needed. Never raises: serving does not need the disk."""
    path = state_dir / "admin-key"
    try:
        if not path.exists():
            _make_key(path)
        key = read_key(path, os.geteuid())
        if path.stat().st_mode & 0o077:  # as a copy or a restore may leave it
            path.chmod(0o600)
    except (OSError, ValueError) as error:
        return StoredKey(path, getattr(error, "strerror", None) or str(error))
    if access.owner_of(key):
        return StoredKey(path, "it holds one of the API keys; delete it to get a new one")
    access.set_admin_key(key)
    return StoredKey(path)


def _make_key(path: Path) -> None:
    """Writes a new key atomically. If two servers share the folder, the first one's key stays."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}-")
    try:
        with os.fdopen(descriptor, "w") as file:
            print(secrets.token_hex(24), file=file, flush=True)
            os.fsync(descriptor)
        try:
            path.hardlink_to(name)
        except OSError:  # the other server was first, or this file system has no hard links
            if not path.exists():
                Path(name).rename(path)
    finally:
        Path(name).unlink(missing_ok=True)
