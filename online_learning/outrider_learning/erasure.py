"""Removes users' data: a tenant's on request, and everyone's with age."""

import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from outrider_learning.buffer import ReplayBuffer
from outrider_learning.config import Storage
from outrider_learning.features import FeatureStore
from outrider_learning.log.sqlite import SqliteLog
from outrider_learning.registry.registry import Registry
from outrider_learning.store import CheckpointStore

_ABANDONED_AFTER_S = 3600


@dataclass
class Purged:
    tenant: str
    records: int = 0  # on this machine; a trainer elsewhere erases its own as soon as it sees the registry
    drafts: list[str] = field(default_factory=list)


def purge(storage: Storage, tenant: str) -> Purged:
    """Covers every model that has state here, not only the one being served. After an error, call it again."""
    store, result, now = CheckpointStore(storage), Purged(tenant), time.time()
    store.write_purge(tenant, now)
    for namespace in sorted({*local_namespaces(storage), *store.list_namespaces()}):
        target, _, draft = namespace.partition("-")
        _purge_namespace(replace(storage, target_fingerprint=target, draft_fingerprint=draft), now, result)
    return result


def local_namespaces(storage: Storage) -> list[str]:
    return [path.name for path in storage.folder.parent.glob("*-*") if re.fullmatch(r"\w+-\w+", path.name)]


def expire(storage: Storage) -> None:
    SqliteLog(storage).expire()
    ReplayBuffer(storage).expire()
    FeatureStore(storage).trim()
    for download in storage.downloads.glob("*"):
        with suppress(FileNotFoundError):
            if download.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                shutil.rmtree(download)


def _purge_namespace(storage: Storage, now: float, result: Purged) -> None:
    registry, tenant = Registry(storage), result.tenant
    # Records first, so that no job that starts after the registry's entry can still find them.
    result.records += SqliteLog(storage).erase(tenant, now) + ReplayBuffer(storage).erase(tenant, now)
    FeatureStore(storage).erase({tenant: now})
    result.drafts += registry.update(lambda state: state.drafts.purge(tenant, time.time()))
    registry.reconcile()
    # Manifests also show a version that was stored but never promoted; the registry, one whose manifest is damaged.
    for version in (*registry.store.read_manifests(), *registry.read().drafts.versions):
        if version.state == "purged" or (tenant in version.tenants and version.data_until <= now):
            registry.store.delete(version.version)
    for folder in (*storage.scratch.glob("*"), *storage.downloads.glob("*")):
        shutil.rmtree(folder, ignore_errors=True)
