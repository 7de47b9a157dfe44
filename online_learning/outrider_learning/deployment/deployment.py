"""One process's view of the deployment's record, and the exchange with the places where it is kept.

Those are the state folder, Redis, and the checkpoint store. What shares a state folder, or shares a Redis and either
its models or its store, is one deployment.
"""

import hashlib
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from outrider_learning.config import DEFAULT_STORE, Storage
from outrider_learning.deployment import inheritance
from outrider_learning.deployment.copies import RecordCopies
from outrider_learning.deployment.record import (
    UNKNOWN_STORE,
    DeploymentRecord,
    Limit,
    Model,
    Store,
    store_location,
    store_url,
    topic_location,
)
from outrider_learning.errors import Faults, NotFound, Unavailable
from outrider_learning.registry.cells import Cell, RedisCell, SqliteCell
from outrider_learning.registry.drafts import Drafts
from outrider_learning.registry.registry import Registry, read_if_there


class Deployment:
    """Any thread may call."""

    def __init__(self, flags: Storage, *, is_serving: bool = True) -> None:
        """A command that only works on the state records neither models nor limits."""
        self._flags = flags
        self.is_serving = is_serving
        self._location = store_location(flags.store_url, flags.state_dir)
        self._lock = threading.Lock()
        self._is_known = False
        self._registry: tuple[Storage, Registry] | None = None
        self.record = _describe(flags) if is_serving else DeploymentRecord()

    @property
    def storage(self) -> Storage:
        """The flags, completed from the record as it was last read."""
        flags, record = self._flags, self.record
        namespaces = record.namespaces_with(flags.weights or flags.namespace) or [flags.namespace]
        markers = record.markers
        return replace(
            flags.of(namespaces[0]),
            retention_bytes=int(self._limit("retention_bytes")),
            retention_seconds=self._limit("retention_seconds"),
            features_bytes=int(self._limit("features_bytes")),
            deployment_ids=record.ids,
            same_targets=frozenset(name.partition("-")[0] for name in namespaces),
            store_marker=markers.pop(self._location, None),
            other_stores=tuple((store_url(location, flags), marker) for location, marker in sorted(markers.items())),
        )

    def read(self) -> Storage:
        """Quick enough to poll. Raises Unavailable only while the record has never been read."""
        faults = self._exchange()
        if not self._is_known:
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

    def sync(self) -> None:
        """Updates every copy, and records the current store if it is new. Does what it can before it raises."""
        faults = self._exchange()
        if self._is_known:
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
                    lines.append(
                        f"{', '.join(names)} of other weights or another vocabulary ({name}) are not served; "
                        "they return with those models"
                    )
        return lines

    def _limit(self, name: str) -> float:
        limit = self.record.limits.get(name)
        return limit.value if limit else float(getattr(self._flags, name))

    @cached_property
    def _shared_cells(self) -> list[Cell]:
        """A new model finds the record by its store, and a new store by its models."""
        if not (url := self._flags.redis_url):
            return []
        names = [self._flags.weights or self._flags.namespace] if self.is_serving else []
        if self._location != DEFAULT_STORE:
            names.append(hashlib.sha256(self._location.encode()).hexdigest()[:16])
        return [RedisCell(url, f"outrider:{name}:deployment") for name in names]

    def _exchange(self) -> Faults:
        """All are read before any is written, so that a new id is made only where there is none."""
        faults, local = Faults(), SqliteCell(self._flags.state_dir / "deployment.sqlite", "deployment")
        documents: dict[Cell, bytes] = {}
        for cells in ([local], self._shared_cells):
            with faults.catching():
                for cell in cells:
                    documents[cell] = self._take_from(cell)
        if not self.record.ids and all(cell in documents for cell in self._shared_cells or [local]):
            self.add(DeploymentRecord(ids=frozenset([uuid.uuid4().hex[:12]])))
        self._is_known = bool(self.record.ids)
        for cell, document in documents.items() if self._is_known else ():
            with faults.catching():
                while DeploymentRecord.parse(document, str(cell)) != (record := self.record):
                    if cell.compare_and_set(document, record.model_dump_json().encode()):
                        break
                    document = self._take_from(cell)
        return faults

    def _take_from(self, cell: Cell) -> bytes:
        self.add(DeploymentRecord.parse(document := cell.get(), str(cell)))
        return document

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
            stores = inheritance.find_first_stores(storage)
            self._enter(stores, inheritance.find_unknown_store(stores, is_serving=self.is_serving))
        elif self.is_serving or self._flags.checkpoint_url:
            is_found = UNKNOWN_STORE in self.record.markers and inheritance.holds_drafts(storage)
            self._enter([storage], self._marking(UNKNOWN_STORE, None) if is_found else DeploymentRecord())

    def _enter(self, stores: Sequence[Storage], facts: DeploymentRecord) -> None:
        """The markers are written first, so that the record never lists a store that lacks its own."""
        for store in stores:
            facts = facts.merge(inheritance.inherit(store))
        for copies in map(RecordCopies, stores):
            facts = facts.merge(self._marking(copies.location, marker := uuid.uuid4().hex))
            copies.write(marker, self.record.merge(facts))
        self.add(facts)

    def _marking(self, location: str, marker: str | None) -> DeploymentRecord:
        """Later than the entry that it replaces, whatever the clock of that entry's machine said."""
        before = self.record.stores.get(location)
        changed = max(time.time(), before.changed + 1e-3 if before else 0)
        return DeploymentRecord(stores={location: Store(changed=changed, marker=marker)})


def _describe(flags: Storage) -> DeploymentRecord:
    return DeploymentRecord(
        models={flags.namespace: Model(first_used=time.time(), weights=flags.weights or flags.namespace)},
        topics=frozenset([topic_location(flags.kafka)] if flags.kafka else []),
        limits={name: Limit(given=flags.given_at, value=getattr(flags, name)) for name in flags.given_limits},
    )
