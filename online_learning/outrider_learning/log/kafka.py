"""The query log of a cluster: one Kafka topic.

kafka-python's constructors and several of its calls block while a broker is down. So each client is created on first
use, by the background thread that owns it, and is created again after any error.
"""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition, errors
from kafka.admin import ConfigResource

from outrider.errors import first_line
from outrider_learning.config import KafkaConfig
from outrider_learning.errors import Unavailable
from outrider_learning.log.base import MAX_BATCH, MAX_RECORD_BYTES
from outrider_learning.log.record import Record, encode

_TIMEOUT_MS = 5000
_POLL_MS = 200
_CHECK_PERIOD_S = 5  # a poll cannot tell a quiet topic from a dead broker

logging.getLogger("kafka").setLevel(logging.CRITICAL)  # it logs every retry; the status has the error once


def set_topic_retention(config: KafkaConfig, seconds: float) -> None:
    """Does nothing if there is no topic yet: the sink creates it with its limits."""
    with closing(_TopicAdmin(config)) as admin:
        admin.change_settings({name: str(value) for name, value in _age_settings(seconds).items()})


def read_topic_retention(config: KafkaConfig) -> float | None:
    """Returns the most seconds until a record written now is due for deletion, or None if there is no topic."""
    with closing(_TopicAdmin(config)) as admin:
        settings = admin.read_settings("its retention is unknown; grant DescribeConfigs on it")
    if settings is None:
        return None
    if "delete" not in settings["cleanup.policy"] or int(settings["retention.ms"]) < 0:
        return math.inf
    # A segment takes records for up to segment.ms, and is deleted once its newest record is older than retention.ms.
    return (int(settings["retention.ms"]) + int(settings["segment.ms"])) / 1000


def _age_settings(seconds: float) -> dict[str, int]:
    milliseconds = int(seconds * 1000)
    return {"retention.ms": milliseconds, "segment.ms": max(milliseconds // 30, 60_000)}


class _Client(ABC):
    def __init__(self, config: KafkaConfig) -> None:
        self._config = config
        self._client: Any = None
        self._options = {
            "bootstrap_servers": config.servers,
            "client_id": "outrider",
            "bootstrap_timeout_ms": _TIMEOUT_MS,
            "request_timeout_ms": _TIMEOUT_MS,
            "reconnect_backoff_max_ms": 1000,
            "security_protocol": ("SASL_" if config.sasl else "") + ("SSL" if config.tls else "PLAINTEXT"),
            "ssl_cafile": config.ca_file and str(config.ca_file),
            "ssl_certfile": config.cert_file and str(config.cert_file),
            "ssl_keyfile": config.cert_file and str(config.cert_file),
            "sasl_mechanism": config.sasl,
            "sasl_plain_username": config.username,
            "sasl_plain_password": config.password,
        }

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with suppress(errors.KafkaError):
                self._close(client)

    @abstractmethod
    def _close(self, client: Any) -> None: ...

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (errors.KafkaError, OSError, ValueError) as error:
            self.close()
            raise Unavailable(f"Kafka at {self._config.servers}: {first_line(error)}") from error


class _TopicAdmin(_Client):
    """Checks each response itself, because kafka-python does not raise when the broker refuses these calls."""

    def read_settings(self, advice: str) -> dict[str, str] | None:
        """Returns the topic's settings, or None if there is no topic.

        If the broker refuses, `advice` ends the error.
        """
        topic = self._config.topic
        with self._translating_errors():
            self._client = self._client or KafkaAdminClient(**self._options)
            [described] = self._client.describe_topics([topic])
            if described["error_code"] == errors.UnknownTopicOrPartitionError.errno:
                return None
            found = self._client.describe_configs([ConfigResource("topic", topic)], config_filter="all")
        if not (settings := found["topic"][topic]):
            raise Unavailable(f"Kafka at {self._config.servers} does not show the settings of {topic}: {advice}")
        return {name: setting["value"] for name, setting in settings.items()}

    def change_settings(self, wanted: dict[str, str]) -> None:
        topic, by_hand = self._config.topic, " and ".join(f"{name}={value}" for name, value in wanted.items())
        advice = f"set {by_hand} on it by hand, or grant DescribeConfigs and AlterConfigs on it"

        def differs() -> bool:
            settings = self.read_settings(advice)
            return settings is not None and not wanted.items() <= settings.items()

        if not differs():
            return
        with self._translating_errors():
            # A request that is not incremental resets every setting that it does not name.
            outcome = self._client.alter_configs([ConfigResource("topic", topic, wanted)], incremental=True)
        if (answer := outcome["topic"][topic]) != "OK":
            raise Unavailable(f"Kafka at {self._config.servers} did not change {topic} ({answer}): {advice}")
        deadline = time.monotonic() + _TIMEOUT_MS / 1000
        while differs() and time.monotonic() < deadline:  # a broker hears of the change just after the controller
            time.sleep(_POLL_MS / 1000)

    def _close(self, client: Any) -> None:
        client.close()


class KafkaSink(_Client):
    def __init__(self, config: KafkaConfig, retention_bytes: int, retention_seconds: float) -> None:
        super().__init__(config)
        # Kafka deletes whole segments only, so a segment must be much smaller than the limits.
        self._topic_settings = {
            "retention.bytes": retention_bytes,
            "segment.bytes": min(max(retention_bytes // 8, 2 << 20), 1 << 30),
            **_age_settings(retention_seconds),
        }
        self._max_record_bytes = MAX_RECORD_BYTES

    def append(self, records: Sequence[Record]) -> int:
        with self._translating_errors():
            while not self._send([encode(record, self._max_record_bytes) for record in records]):
                self.close()
        return 0

    def _send(self, payloads: Sequence[bytes]) -> bool:
        """Returns False if the broker refused a record as too large, after lowering the size limit for a retry.

        The limit is found by trial, because reading it needs a permission that is rarely granted.
        """
        self._client = self._client or self._connect()
        deliveries = [self._client.send(self._config.topic, payload) for payload in payloads]
        for payload, delivery in zip(payloads, deliveries, strict=True):
            try:
                delivery.get(3 * _TIMEOUT_MS / 1000)
            except errors.MessageSizeTooLargeError:
                if len(payload) > self._max_record_bytes:  # it cannot get any shorter
                    raise
                self._max_record_bytes = len(payload) * 3 // 4
                return False
        return True

    def _connect(self) -> Any:
        with (
            closing(KafkaAdminClient(**self._options)) as admin,
            suppress(errors.TopicAlreadyExistsError, errors.TopicAuthorizationFailedError),
        ):
            settings = {name: str(value) for name, value in self._topic_settings.items()}
            admin.create_topics({self._config.topic: {"configs": settings}}, wait_for_metadata=True)
        return KafkaProducer(
            **self._options,
            allow_auto_create_topics=False,  # such a topic would lack the retention limits
            batch_size=1,  # one record per batch, so that a refusal for size is about that record
            max_block_ms=_TIMEOUT_MS,
            delivery_timeout_ms=2 * _TIMEOUT_MS,
            metrics_enabled=False,
        )

    def _close(self, client: Any) -> None:
        client.close(timeout=0)


class KafkaSource(_Client):
    """Assigns itself every partition and uses its group only to store offsets, so it never waits for a rebalance."""

    def __init__(self, config: KafkaConfig, group: str) -> None:
        super().__init__(config)
        self._group = group
        self._uncommitted: list[Any] = []
        self._committed: dict[Any, int] = {}
        self._end_offsets: dict[Any, int] = {}
        self._next_check = 0.0

    def read(self) -> list[bytes]:
        with self._translating_errors():
            if self._client is None or time.monotonic() > self._next_check:
                self._refresh_partitions()
            if self._end_offsets and not self._uncommitted:
                batches = self._client.poll(_POLL_MS, MAX_BATCH).values()
                self._uncommitted = [message for batch in batches for message in batch]
        return [message.value or b"" for message in self._uncommitted]

    def commit(self) -> None:
        offsets = {
            TopicPartition(message.topic, message.partition): message.offset + 1 for message in self._uncommitted
        }
        if offsets:
            with self._translating_errors():
                self._client.commit({key: OffsetAndMetadata(end) for key, end in offsets.items()}, _TIMEOUT_MS)
            self._committed |= offsets
            self._uncommitted = []

    def lag(self) -> int:
        return sum(max(0, end - self._committed[partition]) for partition, end in self._end_offsets.items())

    def close(self) -> None:
        super().close()
        self._uncommitted, self._end_offsets = [], {}

    def _refresh_partitions(self) -> None:
        """Connects if needed, assigns any new partitions, and reads their end offsets."""
        topic = self._config.topic
        if self._client is None:
            # The consumer's own lookup of an unknown topic has no timeout.
            with closing(KafkaAdminClient(**self._options)) as admin:
                if topic not in admin.list_topics():
                    return
            self._client = self._connect()
        consumer = self._client
        partitions = {TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic)}
        if partitions != consumer.assignment():
            consumer.assign(list(partitions))
            self._committed = {partition: consumer.position(partition, _TIMEOUT_MS) or 0 for partition in partitions}
        self._end_offsets = consumer.end_offsets(list(partitions), _TIMEOUT_MS)
        self._next_check = time.monotonic() + _CHECK_PERIOD_S

    def _connect(self) -> Any:
        return KafkaConsumer(
            **self._options,
            group_id=self._group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            allow_auto_create_topics=False,
            session_timeout_ms=_TIMEOUT_MS - 1,
            metrics_enabled=False,
        )

    def _close(self, client: Any) -> None:
        client.close(autocommit=False, timeout_ms=0)
