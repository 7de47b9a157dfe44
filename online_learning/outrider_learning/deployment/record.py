"""The deployment's record. It is kept in several places, and any two copies merge, in any order, to the same result."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel

from outrider_learning.config import DEFAULT_STORE, KafkaConfig, Storage
from outrider_learning.errors import Unavailable

FORMAT_VERSION = 1
UNKNOWN_STORE = "unknown"  # where 7a5ff5d kept drafts that its registry lists: it did not record that

Value = TypeVar("Value")


class Model(BaseModel):
    first_used: float
    weights: str = ""  # as Storage has it; unknown for state that has not been served since 7a5ff5d


class Store(BaseModel):
    changed: float
    marker: str | None  # the name of the record's copy there, which shows that it is in place; None once forgotten


class Limit(BaseModel):
    given: float
    value: float


class Exported(BaseModel):
    time: float
    oldest: dict[str, float]  # as the version has it


class DeploymentRecord(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    ids: frozenset[str] = frozenset()  # more than one if state that began apart has been joined
    models: dict[str, Model] = {}  # by namespace
    stores: dict[str, Store] = {}  # by location
    topics: frozenset[str] = frozenset()
    limits: dict[str, Limit] = {}  # by field of Storage
    tenants: frozenset[str] = frozenset()  # that have been logged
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
            ids=self.ids | other.ids,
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

    def namespaces_with(self, weights: str) -> list[str]:
        """The first holds the state of them all."""
        found = sorted((model.first_used, name) for name, model in self.models.items() if model.weights == weights)
        return [name for _, name in found]

    def is_purged(self, tenant: str, created: float) -> bool:
        return created <= self.purges.get(tenant, -1)

    def is_barred(self, tenant: str, created: float) -> bool:
        return self.is_purged(tenant, created) or created <= self.bars.get(tenant, -1)


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=://).*@|\?.*", "", url) if "://" in url else url


def store_location(url: str, state_dir: Path) -> str:
    """The store in the state folder is recorded by its name alone, so that the folder can be moved."""
    location = without_credentials(url).removeprefix("file://").rstrip("/")
    return DEFAULT_STORE if location == str(state_dir / DEFAULT_STORE) else location


def store_url(location: str, storage: Storage) -> str:
    return location if "://" in location else str(storage.state_dir / location)


def topic_location(kafka: KafkaConfig) -> str:
    return f"{kafka.topic} at {kafka.servers}"


def _unite(
    ours: Mapping[str, Value], theirs: Mapping[str, Value], choose: Callable[[Value, Value], Value]
) -> dict[str, Value]:
    return {**ours, **{key: choose(ours[key], value) if key in ours else value for key, value in theirs.items()}}


def _last_by(order: Callable[[Value], Any]) -> Callable[[Value, Value], Value]:
    return lambda ours, theirs: max(ours, theirs, key=order)


def _merge_models(ours: Model, theirs: Model) -> Model:
    return Model(first_used=min(ours.first_used, theirs.first_used), weights=max(ours.weights, theirs.weights))
