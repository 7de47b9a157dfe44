"""A purge, as an operator asks for it: what it concerns, its erasure, and what is beyond its reach."""

import math
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from outrider_learning.config import Storage
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.deployment.record import DeploymentRecord
from outrider_learning.errors import Faults, NotFound, Unavailable
from outrider_learning.purge import erasure
from outrider_learning.storage.checkpoints import CheckpointStore
from outrider_learning.storage.hidden_states import FeatureStore
from outrider_learning.storage.locations import topic_location
from outrider_learning.storage.namespaces import local_databases

UNFINISHED = "the purge is not finished, and servers of this deployment keep trying: "


@dataclass
class Purged:
    tenant: str
    until: float
    records: int = 0  # on this machine
    drafts: list[str] = field(default_factory=list)
    remains: list[str] = field(default_factory=list)  # what it cannot erase, each with its end


def purge(deployment: Deployment, tenant: str, known: Collection[str] = ()) -> Purged:
    """Returns only if all stored state is rid of the tenant's text. `known` are tenants that may have none."""
    result, faults = Purged(tenant, time.time()), Faults()
    with faults.catching():
        deployment.sync()
    record = deployment.record
    if _survey(deployment.storage, record, result, faults) or tenant in (*known, *record.tenants):
        deployment.add_tenants([tenant])
    elif not faults.messages:
        raise NotFound(f"this deployment knows no tenant {tenant!r}; nothing was erased")

    deployment.add(DeploymentRecord(purges={tenant: result.until}))
    faults = Faults()
    with faults.catching():
        deployment.sync()
    storage, record = deployment.storage, deployment.record
    with faults.catching():
        if deployment.is_serving and deployment.is_known:  # first, so that no replica looks for weights that are gone
            registry = deployment.registry()
            registry.apply_purges(registry.read(), record.purges)
    with faults.catching():
        erasure.erase(storage, record)
    with faults.catching():
        erasure.wipe_free_pages(storage)
    with faults.catching():
        result.remains = [
            *_left_in_kafka(storage, record, result.until),
            *_left_in_exports(record, result),
            *_left_in_stores(storage, record, result),
        ]
    is_stored = deployment.stored.is_purged(tenant, result.until)
    faults.raise_if_any(UNFINISHED if is_stored else "the purge could not be stored, so run it again: ")
    if storage.redis_url and not deployment.is_serving:
        result.remains.append("whatever this deployment's replicas hold on other machines, until each next runs")
    return result


def _survey(storage: Storage, record: DeploymentRecord, result: Purged, faults: Faults) -> bool:
    """Counts before the purge is stored, after which every replica starts to erase. Returns whether it found any."""
    has_shards = False
    for database in local_databases(storage):
        with faults.catching():
            result.records += database.count_of(result.tenant)
    for part in erasure.stored_namespaces(storage, record, faults):
        with faults.catching():
            store, purges = CheckpointStore(part), {result.tenant: result.until}
            for name in erasure.find_purged_drafts(part, purges):
                version = store.describe(name) or erasure.read_drafts(part).find(name)
                if version and version.find_purged(purges):
                    result.drafts.append(name)
            has_shards = has_shards or FeatureStore(part).holds(result.tenant, result.until)
    return bool(result.records or result.drafts or has_shards)


def _left_in_kafka(storage: Storage, record: DeploymentRecord, until: float) -> list[str]:
    ends = dict.fromkeys(sorted(record.topics), "the topic's retention ends")
    if storage.kafka:
        from outrider_learning.log.kafka import read_topic_retention  # slow to import

        ends[topic := topic_location(storage.kafka)] = "the topic's retention ends"
        with suppress(Unavailable):
            if (seconds := read_topic_retention(storage.kafka)) is None:
                del ends[topic]
            else:
                ends[topic] = "you delete the topic" if seconds == math.inf else _show_time(until + seconds)
    return [
        f"records in the Kafka topic {topic}, which no trainer will use, until {end}" for topic, end in ends.items()
    ]


def _left_in_exports(record: DeploymentRecord, result: Purged) -> list[str]:
    return [
        f"the export of {name.partition('/')[2]} made at {_show_time(export.time)}, until you delete it"
        for name, export in sorted(record.exports.items())
        if export.oldest.get(result.tenant, math.inf) <= result.until
    ]


def _left_in_stores(storage: Storage, record: DeploymentRecord, result: Purged) -> list[str]:
    """Another deployment's tenant of the same name may be the same people."""
    found = []
    for place in erasure.own_stores(storage, Faults()):
        for part in map(place.of, CheckpointStore(place).list_namespaces()):
            store, is_ours = CheckpointStore(part), part.namespace in record.models
            versions = [version for version in store.read_manifests() if store.is_foreign(version) or not is_ours]
            names = [version.version for version in versions if version.find_purged({result.tenant: result.until})]
            if FeatureStore(part).holds(result.tenant, result.until, whose="theirs" if is_ours else "anyone's"):
                names.append("features")
            if names:
                folder = f"{store.location}/{part.namespace}"
                found.append(f"another deployment's {', '.join(names)} in {folder}, until that one purges them")
    return found


def _show_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds + 59))  # rounded up, since it may be a deadline
