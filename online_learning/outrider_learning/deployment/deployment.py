"""One process's view of the deployment's record, and the exchange with the places where it is kept.

Those are the state folder, Redis, and the checkpoint store. What shares a state folder, or shares a Redis and either
its models or its store, is one deployment.
"""

import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from outrider_learning.config import Storage
from outrider_learning.deployment import inheritance
from outrider_learning.deployment.backends import (
    RecordBackend,
    are_one,
    has_local_record,
    open_local_cell,
    open_shared_cells,
)
from outrider_learning.deployment.copies import RecordCopies
from outrider_learning.deployment.record import DeploymentRecord, Limit, Model, Sought, Store, find_homes, redis_homes
from outrider_learning.errors import Faults, NotFound, Unavailable
from outrider_learning.registry.backends import RegistryBackend
from outrider_learning.registry.drafts import Drafts
from outrider_learning.registry.registry import Registry, read_if_there
from outrider_learning.storage.locations import UNKNOWN_STORE, store_location, store_url, topic_location


class Deployment:
    """Any thread may call."""

    def __init__(self, flags: Storage, *, is_serving: bool = True) -> None:
        """A command that only works on the state records neither models nor limits."""
        self._flags = flags
        self.is_serving = is_serving
        self._location = store_location(flags.store_url, flags.state_dir)
        self._lock = threading.Lock()
        self._ids: frozenset[str] = frozenset()
        self.stored = DeploymentRecord()  # as much of the record as has reached the state folder or Redis
        self._registry: tuple[Storage, Registry] | None = None
        self.record = _describe(flags) if is_serving else DeploymentRecord()

    @property
    def storage(self) -> Storage:
        """The flags, completed from the record as it was last read."""
        flags, record = self._flags, self.record
        namespaces = record.namespaces_like(flags.namespace)
        markers = record.markers
        return replace(
            flags.of(namespaces[0]),
            retention_bytes=int(self._limit("retention_bytes")),
            retention_seconds=self._limit("retention_seconds"),
            features_bytes=int(self._limit("features_bytes")),
            deployment_ids=self._ids,
            former_ids=frozenset(record.ids) - self._ids,
            same_targets=frozenset(name.partition("-")[0] for name in namespaces),
            store_marker=markers.pop(self._location, None),
            other_stores=tuple((store_url(location, flags), marker) for location, marker in sorted(markers.items())),
        )

    @property
    def is_known(self) -> bool:
        """Until then, the flags' defaults must delete nothing."""
        return bool(self.record.ids)

    def read(self) -> Storage:
        """Quick enough to poll. Raises Unavailable only while there may be a record that has never been read."""
        faults = self._exchange()
        if not self.is_known and (self._flags.redis_url or has_local_record(self._flags)):
            faults.raise_if_any()
        return self.storage

    def registry(self) -> Registry:
        storage, opened = self.read(), self._registry
        if opened is None or opened[0] != storage:
            opened = self._registry = storage, Registry(storage)
        return opened[1]

    def add(self, facts: DeploymentRecord) -> None:
        """They are stored at the next `read` or `sync`."""
        with self._lock:
            self.record = self.record.merge(facts)

    def add_tenants(self, names: Iterable[str]) -> None:
        if new := frozenset(names) - self.record.tenants:
            self.add(DeploymentRecord(tenants=new))

    def sync(self) -> None:
        """Updates every copy, and records the current store if it is new. Does what it can before it raises."""
        faults = self._exchange()
        if self.is_known:
            with faults.catching():
                self._exchange_with_store()
            faults.extend(self._exchange())
        faults.raise_if_any()

    def require_store(self) -> Storage:
        """For whoever is about to put users' text into the store: a later purge must know to look there."""
        if self.storage.store_marker is None:
            self.sync()
        RecordCopies(storage := self.storage).require_present()
        return storage

    def forget(self, url: str) -> None:
        """Gives up a store that is gone for good. If it is the current one, it starts anew."""
        self.read()
        location = store_location(url, self._flags.state_dir)
        if location not in self.record.markers:
            known = ", ".join(sorted(self.record.markers)) or "none"
            raise NotFound(f"this deployment has no checkpoint store {location!r:.200}; it has {known}")
        self.add(self._marking(location, None))
        self._exchange().raise_if_any()
        with suppress(Unavailable):  # the current one may be away too
            self.sync()

    def describe_left_behind(self) -> list[str]:
        """The learned drafts of models that are not being served. It asks no store, and never raises."""
        storage, lines = self.storage, []
        with suppress(Unavailable):
            for name in sorted(self.record.models.keys() - {storage.namespace}):
                drafts = read_if_there(storage.of(name)) or Drafts()
                drafts.purge(self.record.purges)
                if names := [version.version for version in drafts.versions if version.stored]:
                    lines.append(f"{', '.join(names)}: learned for other models ({name}), and served only with those")
        return lines

    def _limit(self, name: str) -> float:
        limit = self.record.limits.get(name)
        return limit.value if limit else float(getattr(self._flags, name))

    @cached_property
    def _shared_cells(self) -> list[RegistryBackend]:
        return open_shared_cells(self._flags, by_models=self.is_serving)

    def _exchange(self) -> Faults:
        """All are read before any is written, so that a new id is made only where there is none."""
        faults, flags, local, shared = Faults(), self._flags, None, None
        with faults.catching():
            local = RecordBackend(open_local_cell(flags))
        with faults.catching():
            shared = list(map(RecordBackend, self._shared_cells))
        cells = list(filter(None, [local, *(shared or [])]))
        with faults.catching():
            if local and local.record.ids and self._shared_cells:
                self._refuse_to_mix(local.record, shared)
            for cell in cells:
                self.add(cell.record)
            self._take_id(may_make=bool(shared if self._shared_cells else local))
            for cell in cells if self.is_known else ():
                with faults.catching():
                    cell.include(self.record)
                    self.stored = self.stored.merge(cell.record)
        return faults

    def _refuse_to_mix(self, local: DeploymentRecord, shared: list[RecordBackend] | None) -> None:
        """A deployment may move to an empty Redis. Joining another would bring each the other's purges and limits."""
        records = [cell.record for cell in shared or ()]
        if not are_one(local, records, self._flags) and (shared is None or any(record.ids for record in records)):
            raise Unavailable(
                f"the state folder {self._flags.state_dir} is not known to belong to the deployment in this Redis; "
                "if it is another's, give another --state-dir"
            )

    def _take_id(self, *, may_make: bool) -> None:
        homes = find_homes(self._flags)
        if own := self.record.ids_in(homes):
            self.add(DeploymentRecord(ids=dict.fromkeys(own, redis_homes(self._flags))))
        elif may_make and homes and (self.is_serving or not self.is_known):
            self.add(DeploymentRecord(ids={uuid.uuid4().hex[:12]: homes}))
        self._ids = self.record.ids_in(homes) or self._ids

    def _exchange_with_store(self) -> None:
        storage = self.storage
        if storage.store_marker:
            copies = RecordCopies(storage)
            copy = copies.read()
            if storage.redis_url and copies.is_own(copy):  # Redis may have restarted from an old dump
                self.add(copy.record)
            if copy.record != self.record or not copies.is_own(copy):
                copies.write(storage.store_marker, self.record)
        elif not self.record.stores:
            if not self.is_serving:
                inheritance.require_registries(storage)
            self._enter(inheritance.find_first_stores(storage))
        elif self.is_serving or self._flags.checkpoint_url:
            self._enter([storage])

    def _enter(self, stores: Sequence[Storage]) -> None:
        """The markers are written first, so that the record never lists a store that lacks its own."""
        facts, is_first = DeploymentRecord(), not self.record.stores
        for store in stores:
            facts = facts.merge(inheritance.inherit(store))
        unknown = self.record.stores.get(UNKNOWN_STORE)
        sought = unknown.sought if unknown else frozenset()
        if is_first and not facts.stores:
            sought = inheritance.list_sought(stores[0])
        missing = frozenset(item for item in sought if not any(inheritance.holds(store, item) for store in stores))
        if missing or unknown:
            facts = facts.merge(self._marking(UNKNOWN_STORE, UNKNOWN_STORE if missing else None, missing))
        for copies in map(RecordCopies, stores):
            facts = facts.merge(self._marking(copies.location, marker := uuid.uuid4().hex))
            copies.write(marker, self.record.merge(facts))
        self.add(facts)

    def _marking(self, location: str, marker: str | None, sought: frozenset[Sought] = frozenset()) -> DeploymentRecord:
        """Later than the entry that it replaces, whatever the clock of that entry's machine said."""
        before = self.record.stores.get(location)
        changed = max(time.time(), before.changed + 1e-3 if before else 0)
        return DeploymentRecord(stores={location: Store(changed=changed, marker=marker, sought=sought)})


def uses_state_folder(flags: Storage) -> bool:
    """Whether the deployment in this Redis has state in this folder. It writes nothing."""
    if not has_local_record(flags):
        return inheritance.lacks_registries(flags)
    shared = [RecordBackend(cell).record for cell in open_shared_cells(flags, by_models=False)]
    return are_one(RecordBackend(open_local_cell(flags)).record, shared, flags)


def _describe(flags: Storage) -> DeploymentRecord:
    return DeploymentRecord(
        models={flags.namespace: Model(first_served=time.time(), weights=flags.weights or flags.namespace)},
        topics=frozenset([topic_location(flags.kafka)] if flags.kafka else []),
        limits={name: Limit(given=flags.given_at, value=getattr(flags, name)) for name in flags.given_limits},
    )
