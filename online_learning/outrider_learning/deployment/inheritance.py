"""What the record takes over from a store that is new to it: 7a5ff5d's state, or the last copy of a record."""

import time
from collections.abc import Sequence
from contextlib import suppress

from outrider_learning.config import DEFAULT_STORE, Storage
from outrider_learning.deployment.copies import RecordCopies
from outrider_learning.deployment.record import UNKNOWN_STORE, DeploymentRecord, Model, Store, topic_location
from outrider_learning.errors import Unavailable
from outrider_learning.registry.cells import REGISTRY_FILE
from outrider_learning.registry.drafts import Drafts
from outrider_learning.registry.registry import read_if_there
from outrider_learning.store import CheckpointStore

# In place of `first_used`. Of several namespaces with the same weights, one that has drafts should be served.
_SERVED_WITH_DRAFTS, _WITH_DRAFTS, _WITHOUT_DRAFTS = 0, 1, 2


def find_first_stores(storage: Storage) -> list[Storage]:
    """7a5ff5d may have used the store in the state folder before another was given."""
    default = storage.state_dir / DEFAULT_STORE
    is_unlisted = RecordCopies(storage).location != DEFAULT_STORE and default.is_dir()
    return [storage.in_store(str(default), None), storage] if is_unlisted else [storage]


def find_unknown_store(stores: Sequence[Storage], *, is_serving: bool) -> DeploymentRecord:
    """If the registries list drafts and these stores hold none, 7a5ff5d kept them somewhere else."""
    storage = stores[-1]
    if not storage.redis_url and not is_serving:
        folders = (storage.of(name).folder for name in storage.local_namespaces())
        if not all((folder / REGISTRY_FILE).exists() for folder in folders):
            raise Unavailable(
                "this state does not list its stores yet, and its registry is in Redis; "
                "give the server's --redis and --checkpoint-store, as variables or in --config"
            )
    is_listed = any(version.stored for drafts in _read_registries(storage) for version in drafts.versions)
    if is_listed and not any(map(holds_drafts, stores)):
        return DeploymentRecord(stores={UNKNOWN_STORE: Store(changed=time.time(), marker=UNKNOWN_STORE)})
    return DeploymentRecord()


def holds_drafts(storage: Storage) -> bool:
    return any(CheckpointStore(storage.of(name)).list_versions() for name in CheckpointStore(storage).list_namespaces())


def inherit(storage: Storage) -> DeploymentRecord:
    """Takes no id, because the store may be a copy: what is later copied into it must count as another's."""
    copies, record = RecordCopies(storage), _from_purge_files(storage, _read_registries(storage))
    unclaimed = {*CheckpointStore(storage).list_namespaces()}
    for copy in copies.read_others():
        if copies.is_own(copy):
            record = record.merge(copy.record.model_copy(update={"ids": frozenset()}))
            continue
        unclaimed -= copy.record.models.keys()
        if storage.kafka and topic_location(storage.kafka) in copy.record.topics:
            for bars in (copy.record.purges, copy.record.bars):
                record = record.merge(DeploymentRecord(bars=bars))
    names = unclaimed.union(storage.local_namespaces()) - record.models.keys()
    return record.merge(DeploymentRecord(models={name: Model(first_used=_rank(storage, name)) for name in names}))


def _rank(storage: Storage, namespace: str) -> float:
    if not CheckpointStore(storage.of(namespace)).list_versions():
        return _WITHOUT_DRAFTS
    return _SERVED_WITH_DRAFTS if namespace == storage.namespace else _WITH_DRAFTS


def _read_registries(storage: Storage) -> list[Drafts]:
    found = []
    for name in {*storage.local_namespaces(), *CheckpointStore(storage).list_namespaces(), storage.namespace}:
        with suppress(Unavailable):  # one model's damaged registry must not stop the others
            found.append(read_if_there(storage.of(name)))
    return list(filter(None, found))


def _from_purge_files(storage: Storage, registries: Sequence[Drafts]) -> DeploymentRecord:
    """7a5ff5d's files do not say whose they are. A purge that a registry of this deployment has noted was made here."""
    found = CheckpointStore(storage).read_purges()
    own = {
        tenant: until
        for tenant, until in found.items()
        if any(drafts.purges.get(tenant, 0) >= until for drafts in registries)
    }
    return DeploymentRecord(purges=own, bars={tenant: found[tenant] for tenant in found.keys() - own.keys()})
