"""Removes users' data: a tenant's on request, and everyone's with age."""

import re
import shutil
import time
from dataclasses import dataclass, field, replace

from outrider_learning.buffer import ReplayBuffer
from outrider_learning.config import Storage
from outrider_learning.log.sqlite import SqliteLog
from outrider_learning.registry.registry import Registry
from outrider_learning.store import CheckpointStore


@dataclass
class Purged:
    tenant: str
    records: int = 0  # on this machine; a trainer elsewhere erases its own as soon as it sees the registry
    drafts: list[str] = field(default_factory=list)


def purge(storage: Storage, tenant: str) -> Purged:
    """Covers every model that has state here, not only the one being served. After an error, call it again."""
    local = {path.name for path in storage.folder.parent.glob("*-*") if re.fullmatch(r"\w+-\w+", path.name)}
    result = Purged(tenant)
    for namespace in sorted(local | set(CheckpointStore(storage).list_namespaces())):
        target, _, draft = namespace.partition("-")
        _purge_namespace(replace(storage, target_fingerprint=target, draft_fingerprint=draft), result)
    return result


def expire(storage: Storage) -> None:
    SqliteLog(storage).expire()
    ReplayBuffer(storage).expire()


def _purge_namespace(storage: Storage, result: Purged) -> None:
    registry, tenant, now = Registry(storage), result.tenant, time.time()
    # Records first, so that no job that starts after the registry's entry can still find them.
    result.records += SqliteLog(storage).erase(tenant, now) + ReplayBuffer(storage).erase(tenant, now)
    result.drafts += registry.update(lambda state: state.drafts.purge(tenant, time.time()))
    registry.reconcile()
    for version in registry.store.read_manifests():  # also any that was stored but never promoted
        if tenant in version.tenants and version.data_until <= now:
            registry.store.delete(version.version)
    for candidate in storage.scratch.glob("*"):
        shutil.rmtree(candidate, ignore_errors=True)
