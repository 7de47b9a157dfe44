"""The deployment's record. It is kept in several places, and any two copies merge, in any order, to the same result."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel

from outrider_learning.config import Storage
from outrider_learning.errors import Unavailable
from outrider_learning.storage.locations import without_credentials

FORMAT_VERSION = 1

Value = TypeVar("Value")


class Model(BaseModel):
    # Both are unknown until it is served.
    weights: str = ""  # as Storage has it
    first_served: float | None = None
    had_drafts: bool = False  # before it was recorded, so it shares no other's


class Sought(BaseModel, frozen=True):
    """What 7a5ff5d's state speaks of: a version, or without one, hidden states."""

    namespace: str
    version: str | None = None
    checksum: str | None = None


class Store(BaseModel):
    changed: float
    marker: str | None  # the name of the record's copy there, which shows that it is in place; None once forgotten
    sought: frozenset[Sought] = frozenset()  # by which the unknown store is recognised


class Limit(BaseModel):
    given: float
    value: float


class Exported(BaseModel):
    time: float
    oldest: dict[str, float]  # as the version has it


class DeploymentRecord(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    ids: dict[str, frozenset[str]] = {}  # each with the homes in which it is used, so that a clone takes a new one
    models: dict[str, Model] = {}  # by namespace
    stores: dict[str, Store] = {}  # by location
    topics: frozenset[str] = frozenset()
    limits: dict[str, Limit] = {}  # by field of Storage
    tenants: frozenset[str] = frozenset()  # that have been served or purged
    purges: dict[str, float] = {}  # each tenant's latest
    bars: dict[str, float] = {}  # others' purges, which erase nothing here but keep records out of the buffer
    exports: dict[str, Exported] = {}  # by namespace and version

    @classmethod
    def parse(cls, document: bytes, place: str) -> Self:
        if not document:
            return cls()
        try:
            if (found := json.loads(document)["format_version"]) != FORMAT_VERSION:
                raise Unavailable(f"the deployment's record in {place} has format {found}, from a later release")
            return cls.model_validate_json(document)
        except (ValueError, TypeError, KeyError) as error:
            raise Unavailable(f"the deployment's record in {place} is damaged; delete it, and it is rebuilt") from error

    def merge(self, other: "DeploymentRecord") -> "DeploymentRecord":
        return DeploymentRecord(
            ids=_unite(self.ids, other.ids, frozenset.union),
            models=_unite(self.models, other.models, _merge_models),
            stores=_unite(self.stores, other.stores, _last_by(lambda store: (store.changed, store.marker or ""))),
            topics=self.topics | other.topics,
            limits=_unite(self.limits, other.limits, _last_by(lambda limit: (limit.given, limit.value))),
            tenants=self.tenants | other.tenants,
            purges=_unite(self.purges, other.purges, max),
            bars=_unite(self.bars, other.bars, max),
            exports=_unite(self.exports, other.exports, _last_by(lambda export: export.time)),
        )

    @property
    def markers(self) -> dict[str, str]:
        """By location, of the stores that are not forgotten."""
        return {location: store.marker for location, store in self.stores.items() if store.marker}

    def namespaces_like(self, namespace: str) -> list[str]:
        """Those of the same weights. The first holds the state that this one uses."""
        if not (own := self.models.get(namespace)) or not own.weights:
            return [namespace]
        same = sorted((model.first_served, name) for name, model in self.models.items() if model.weights == own.weights)
        return [namespace] * own.had_drafts + [name for _, name in same]

    def ids_in(self, homes: frozenset[str]) -> frozenset[str]:
        return frozenset(name for name, own in self.ids.items() if own & homes)

    def is_purged(self, tenant: str, created: float) -> bool:
        return created <= self.purges.get(tenant, -1)

    def is_barred(self, tenant: str, created: float) -> bool:
        return self.is_purged(tenant, created) or created <= self.bars.get(tenant, -1)


def redis_homes(storage: Storage) -> frozenset[str]:
    return frozenset([without_credentials(storage.redis_url)] if storage.redis_url else [])


def find_homes(storage: Storage) -> frozenset[str]:
    """The Redis, and this very state folder: a copy has another inode, and a new container sees the same."""
    with suppress(OSError):
        return redis_homes(storage) | {f"{storage.state_dir.resolve()}:{storage.state_dir.stat().st_ino}"}
    return redis_homes(storage)


def _unite(
    ours: Mapping[str, Value], theirs: Mapping[str, Value], choose: Callable[[Value, Value], Value]
) -> dict[str, Value]:
    return {**ours, **{key: choose(ours[key], value) if key in ours else value for key, value in theirs.items()}}


def _last_by(order: Callable[[Value], Any]) -> Callable[[Value, Value], Value]:
    return lambda ours, theirs: max(ours, theirs, key=order)


def _merge_models(ours: Model, theirs: Model) -> Model:
    return Model(
        weights=max(ours.weights, theirs.weights),
        first_served=min(filter(None, (ours.first_served, theirs.first_served)), default=None),
        had_drafts=ours.had_drafts or theirs.had_drafts,
    )
