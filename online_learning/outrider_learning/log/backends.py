"""Picks the query log that the settings ask for."""

from outrider_learning.config import Storage
from outrider_learning.log.base import Sink, Source
from outrider_learning.log.sqlite import SqliteLog


def open_sink(storage: Storage) -> Sink:
    if storage.kafka is None:
        return SqliteLog(storage)
    from outrider_learning.log.kafka import KafkaSink  # slow to import

    return KafkaSink(storage.kafka, storage.retention_bytes, storage.retention_seconds)


def open_source(storage: Storage, reader: str) -> Source:
    """Returns the log's consumer end. Kafka keeps consumed records, so a new `reader` starts from the oldest."""
    if storage.kafka is None:
        return SqliteLog(storage)
    from outrider_learning.log.kafka import KafkaSource

    return KafkaSource(storage.kafka, f"outrider-{storage.namespace}-{reader}")
