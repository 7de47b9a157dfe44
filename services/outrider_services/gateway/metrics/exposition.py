"""Prometheus's text format. Serve's proxy imports this, so it imports little."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import cast

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
LIFETIME_S = 1  # of an answer; a scrape needs no key, so it must not be a way to keep the replicas busy


def render(families: Iterable[Metric]) -> bytes:
    """Merges the families of one name. A series that comes twice, as the registry's from two gateways, is kept once."""
    merged: dict[str, Metric] = {}
    seen = set()
    for family in families:
        for sample in family.samples:
            if (series := (sample.name, frozenset(sample.labels.items()))) not in seen:
                seen.add(series)
                if family.name not in merged:
                    merged[family.name] = Metric(family.name, family.documentation, family.type)
                merged[family.name].samples.append(sample)
    return generate_latest(cast(CollectorRegistry, SimpleNamespace(collect=merged.values)))
