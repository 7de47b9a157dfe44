"""What the record takes over from a store that is new to it: 7a5ff5d's state, or the last copy of a record."""

import time
from collections.abc import Sequence
from contextlib import suppress

from outrider.names import HEADS
from outrider_learning.config import DEFAULT_STORE, Storage
from outrider_learning.deployment.copies import RecordCopies
from outrider_learning.deployment.record import DeploymentRecord, Model, Sought
from outrider_learning.errors import LearningError, Unavailable
from outrider_learning.log.record import decode
from outrider_learning.registry.backends import REGISTRY_FILE
from outrider_learning.registry.drafts import Drafts
from outrider_learning.registry.registry import read_if_there
from outrider_learning.storage.checkpoints import CheckpointStore
from outrider_learning.storage.hidden_states import FeatureStore
from outrider_learning.storage.locations import topic_location
from outrider_learning.storage.namespaces import local_databases
from outrider_learning.storage.replay_buffer import ReplayBuffer


def find_first_stores(storage: Storage) -> list[Storage]:
    """7a5ff5d may have used the store in the state folder before another was given."""
    default = storage.state_dir / DEFAULT_STORE
    is_unlisted = RecordCopies(storage).location != DEFAULT_STORE and default.is_dir()
    return [storage.in_store(str(default), None), storage] if is_unlisted else [storage]


def lacks_registries(storage: Storage) -> bool:
    """Then 7a5ff5d kept them in Redis."""
    return not all((storage.of(name).folder / REGISTRY_FILE).exists() for name in storage.local_namespaces())


def require_registries(storage: Storage) -> None:
    if not storage.redis_url and lacks_registries(storage):
        raise Unavailable(
            "this state does not list its stores yet, and its registry is in Redis; "
            "give the server's --redis and --checkpoint-store, as variables or in --config"
        )


def list_sought(storage: Storage) -> frozenset[Sought]:
    sought = {
        Sought(namespace=name, version=version.version, checksum=version.checksum)
        for name, drafts in _read_registries(storage).items()
        for version in drafts.versions
        if version.stored
    }
    names = (name for name in storage.local_namespaces() if _expects_features(storage.of(name)))
    return frozenset(sought.union(Sought(namespace=name) for name in names))


def holds(storage: Storage, sought: Sought) -> bool:
    storage = storage.of(sought.namespace)
    if sought.version is None:
        return bool(FeatureStore(storage).first_arrival())
    if found := CheckpointStore(storage).describe(sought.version):
        return found.checksum == sought.checksum
    return sought.version in CheckpointStore(storage).list_versions()  # with a damaged manifest


def inherit(storage: Storage) -> DeploymentRecord:
    copies, registries = RecordCopies(storage), _read_registries(storage)
    record = _from_purge_files(storage, list(registries.values()))
    for copy in copies.read_others():
        if copies.is_own(copy):
            # Its ids become former ones, because the store may be a copy: what is later copied into it is another's.
            record = record.merge(copy.record.model_copy(update={"ids": dict.fromkeys(copy.record.ids, frozenset())}))
        elif storage.kafka and topic_location(storage.kafka) in copy.record.topics:
            for bars in (copy.record.purges, copy.record.bars):
                record = record.merge(DeploymentRecord(bars=bars))
    # In a store that others may share, a namespace is this deployment's only if it has other state of it.
    inside = CheckpointStore(storage).list_namespaces() if copies.location == DEFAULT_STORE else []
    names = {*inside, *registries, *storage.local_namespaces(), storage.namespace} - record.models.keys()
    models = {name: Model(had_drafts=bool(CheckpointStore(storage.of(name)).list_versions())) for name in names}
    return record.merge(DeploymentRecord(models=models))


def _expects_features(storage: Storage) -> bool:
    for database in local_databases(storage, [storage.namespace]):
        with suppress(LearningError):
            if isinstance(database, ReplayBuffer):
                if database.of(min(HEADS)).count_since(time.time() - storage.retention_seconds, 1):
                    return True
            elif any(decode(payload).has_features for payload in database.read()):
                return True
    return False


def _read_registries(storage: Storage) -> dict[str, Drafts]:
    found = {}
    for name in {*storage.local_namespaces(), *CheckpointStore(storage).list_namespaces(), storage.namespace}:
        with suppress(Unavailable):  # one model's damaged registry must not stop the others
            if drafts := read_if_there(storage.of(name)):
                found[name] = drafts
    return found


def _from_purge_files(storage: Storage, registries: Sequence[Drafts]) -> DeploymentRecord:
    """7a5ff5d's files do not say whose they are. A purge that a registry of this deployment has noted was made here."""
    found = CheckpointStore(storage).read_purges()
    own = {
        tenant: until
        for tenant, until in found.items()
        if any(drafts.purges.get(tenant, 0) >= until for drafts in registries)
    }
    return DeploymentRecord(purges=own, bars={tenant: found[tenant] for tenant in found.keys() - own.keys()})
