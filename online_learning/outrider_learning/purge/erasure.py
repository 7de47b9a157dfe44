"""Removes users' text from every place that the deployment's record lists: what is purged, and what is too old.

Each function does what it can before it raises, and may be interrupted anywhere and called again.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress

from outrider_learning.config import Storage
from outrider_learning.deployment.copies import RecordCopies
from outrider_learning.deployment.record import DeploymentRecord
from outrider_learning.errors import Faults, Unavailable
from outrider_learning.registry.drafts import Drafts
from outrider_learning.registry.registry import read_if_there
from outrider_learning.storage.checkpoints import CheckpointStore
from outrider_learning.storage.folders import remove_abandoned
from outrider_learning.storage.hidden_states import FeatureStore
from outrider_learning.storage.namespaces import UNLIMITED, local_databases, open_namespace

logger = logging.getLogger(__name__)


def erase(storage: Storage, record: DeploymentRecord) -> None:
    """What the record's purges concern, and what killed processes have left."""
    faults, purges = Faults(), record.purges
    for database in local_databases(storage):
        with faults.catching():
            for tenant, until in purges.items():
                database.erase(tenant, until)
    for local in map(storage.of, storage.local_namespaces()):
        with faults.catching():
            remove_abandoned([*local.scratch.glob("*"), *local.downloads.glob("*")])
    for part in stored_namespaces(storage, record, faults):
        with faults.catching():
            store = CheckpointStore(part)
            store.remove_parts()
            for name in find_purged_drafts(part, purges):
                store.delete(name)
                logger.info("deleted the draft %s of %s, which a purge concerns", name, part.namespace)
        with faults.catching():
            if purges:
                FeatureStore(part).erase(purges)
    faults.raise_if_any()


def wipe_free_pages(storage: Storage) -> None:
    """It rewrites all of them, so it is for a start, which follows every crash, and for a purge."""
    faults = Faults()
    for database in local_databases(storage):
        with faults.catching():
            database.wipe_free_pages()
    faults.raise_if_any()


def expire(storage: Storage, record: DeploymentRecord) -> None:
    faults = Faults()
    for database in local_databases(storage):
        with faults.catching():
            database.expire()
    for part in stored_namespaces(storage, record, faults):
        with faults.catching():
            if part.store_marker:  # until then, the store may know of a longer retention
                FeatureStore(part).trim()
    if storage.kafka and "retention_seconds" in record.limits:
        from outrider_learning.log.kafka import set_topic_retention  # slow to import

        with faults.catching():
            set_topic_retention(storage.kafka, storage.retention_seconds)
    faults.raise_if_any()


def own_stores(storage: Storage, faults: Faults) -> list[Storage]:
    """Those that are in their place, and are this deployment's to delete from."""
    stores = []
    with faults.catching():
        RecordCopies(storage).require_present()
        stores.append(storage)
    for other in (storage.in_store(*store) for store in storage.other_stores):
        with faults.catching():
            RecordCopies(other).require_own()
            stores.append(other)
    return stores


def stored_namespaces(storage: Storage, record: DeploymentRecord, faults: Faults) -> list[Storage]:
    parts: list[Storage] = []
    for store in own_stores(storage, faults):
        with faults.catching():
            names = sorted(record.models.keys() & CheckpointStore(store).list_namespaces())
            parts += (open_namespace(store, name) for name in names)
    return parts


def find_purged_drafts(storage: Storage, purges: Mapping[str, float]) -> list[str]:
    store, found = CheckpointStore(storage), []
    for name in store.list_versions() if purges else ():
        version = store.describe(name, even_if_pending=True)
        if version is None:  # nothing says whose requests it holds, so one of ours stays only if it is listed as clean
            drafts = read_drafts(storage)
            listed = drafts.find(name)
            if drafts.has_reserved(name) and (listed is None or not listed.stored or listed.find_purged(purges)):
                found.append(name)
        elif version.find_purged(purges) and (not store.is_foreign(version) or read_drafts(storage).lists(version)):
            found.append(name)
    return found


def read_drafts(storage: Storage) -> Drafts:
    """The registry of an earlier model may be in a Redis that is no longer given."""
    with suppress(Unavailable):
        if drafts := read_if_there(storage):
            return drafts
    return CheckpointStore(storage).read_decisions(of_anyone=True) or Drafts(last_number=UNLIMITED)
