"""The copies of the deployment's record that are quick to read and to change: in the state folder, and in Redis."""

import hashlib

from outrider_learning.config import DEFAULT_STORE, Storage
from outrider_learning.deployment.record import DeploymentRecord, redis_homes
from outrider_learning.registry.backends import RedisBackend, RegistryBackend, SqliteBackend
from outrider_learning.storage.locations import store_location

RECORD_FILE = "deployment.sqlite"


class RecordBackend:
    """One reading of a copy."""

    def __init__(self, cell: RegistryBackend) -> None:
        self._cell = cell
        self._document, self.record = self._read()

    def include(self, record: DeploymentRecord) -> None:
        while (merged := self.record.merge(record)) != self.record:
            if self._cell.compare_and_set(self._document, document := merged.model_dump_json().encode()):
                self._document, self.record = document, merged
            else:
                self._document, self.record = self._read()

    def _read(self) -> tuple[bytes, DeploymentRecord]:
        document = self._cell.get()
        return document, DeploymentRecord.parse(document, str(self._cell))


def open_local_cell(flags: Storage) -> RegistryBackend:
    return SqliteBackend(flags.state_dir / RECORD_FILE, "deployment")


def has_local_record(flags: Storage) -> bool:
    """A full disk leaves an empty file."""
    return (path := flags.state_dir / RECORD_FILE).exists() and path.stat().st_size > 0


def open_shared_cells(flags: Storage, *, by_models: bool) -> list[RegistryBackend]:
    """A new model finds the record by its store, and a new store by its models."""
    if not flags.redis_url:
        return []
    names = [flags.weights or flags.namespace] if by_models else []
    if (location := store_location(flags.store_url, flags.state_dir)) != DEFAULT_STORE:
        names.append(hashlib.sha256(location.encode()).hexdigest()[:16])
    return [RedisBackend(flags.redis_url, f"outrider:{name}:deployment") for name in names]


def are_one(local: DeploymentRecord, shared: list[DeploymentRecord], flags: Storage) -> bool:
    """Whether the state folder is known to belong to the deployment in this Redis."""
    return bool(local.ids_in(redis_homes(flags))) or any(local.ids.keys() & record.ids.keys() for record in shared)
