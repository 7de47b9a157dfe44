import math
import socket
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import pytest
from kafka import KafkaAdminClient, KafkaProducer
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ConfigResource, ResourcePattern, ResourceType

from outrider_learning.config import KafkaConfig
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.errors import Unavailable
from outrider_learning.log.backends import open_sink, open_source
from outrider_learning.log.kafka import read_topic_retention, set_topic_retention
from outrider_learning.log.record import decode
from outrider_learning.log.sqlite import SqliteLog
from outrider_learning.log.writer import LogWriter
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.supervisor.ingest import LogConsumer
from tests.learning.rig import random_record
from tests.services.rig import wait_until
from tests.services_rig import PASSWORD, USERNAME


def append(storage, records):
    with closing(open_sink(storage)) as sink:
        return sink.append(records)


def consume(storage, count, reader="reader"):
    found = []
    with closing(open_source(storage, reader)) as source:
        while len(found) < count:
            found += wait_until(source.read)
            source.commit()
        assert source.lag() == 0
    return [decode(payload) for payload in found]


def ids(records):
    return [record.id for record in records]


def admin_of(storage):
    return closing(KafkaAdminClient(bootstrap_servers=storage.kafka.servers))


def make_topic(storage, settings):
    with admin_of(storage) as admin:
        admin.create_topics({storage.kafka.topic: {"configs": settings}}, wait_for_metadata=True)


def settings_of(storage):
    topic = storage.kafka.topic
    with admin_of(storage) as admin:
        settings = admin.describe_configs([ConfigResource("topic", topic)])["topic"][topic]
    return {name: setting["value"] for name, setting in settings.items() if "TOPIC" in setting["config_source"]}


@pytest.fixture
def secure(cluster_storage, services):
    return replace(
        cluster_storage.kafka,
        servers=services.secure_kafka,
        tls=True,
        ca_file=services.ca_file,
        cert_file=services.cert_file,
        sasl="PLAIN",
        username=USERNAME,
        password=PASSWORD,
    )


def test_records_come_again_until_they_are_committed(any_storage):
    first, second = [random_record(seed) for seed in range(3)], [random_record(seed) for seed in range(300)]
    with closing(open_source(any_storage, "reader")) as source:
        assert source.read() == []
        append(any_storage, first)
        assert wait_until(source.read) == source.read()
    assert ids(consume(any_storage, 3)) == ids(first)
    append(any_storage, second)
    assert ids(consume(any_storage, 300)) == ids(second)


def test_a_record_over_a_megabyte_is_cut(any_storage):
    append(any_storage, [random_record(reply=20_000)])
    assert 12_000 < len(consume(any_storage, 1)[0].trace.verdicts) < 15_000


def test_a_lower_limit_of_the_broker_is_found_and_kept_to(cluster_storage):
    make_topic(cluster_storage, {"max.message.bytes": "20000"})
    append(cluster_storage, [random_record(reply=1000)])
    assert 200 < len(consume(cluster_storage, 1)[0].trace.verdicts) < 300


def test_whatever_the_broker_compresses_with_is_read(cluster_storage):
    make_topic(cluster_storage, {})
    topic, records = cluster_storage.kafka.topic, []
    with admin_of(cluster_storage) as admin, closing(open_sink(cluster_storage)) as sink:
        for codec in ("zstd", "lz4", "snappy", "gzip"):
            admin.alter_configs([ConfigResource("topic", topic, {"compression.type": codec})])
            wait_until(lambda codec=codec: settings_of(cluster_storage) == {"compression.type": codec})
            records.append(random_record(reply=2000))
            sink.append(records[-1:])
    assert ids(consume(cluster_storage, 4)) == ids(records)


def test_the_topic_is_made_with_the_retention_limits(cluster_storage):
    append(replace(cluster_storage, retention_bytes=50 << 20, retention_seconds=7200), [random_record()])
    settings = settings_of(cluster_storage)
    assert (settings["retention.bytes"], settings["retention.ms"]) == (str(50 << 20), "7200000")


def test_an_existing_topic_follows_the_retention_and_keeps_its_other_settings(cluster_storage):
    config = cluster_storage.kafka
    set_topic_retention(config, 7200)
    assert read_topic_retention(config) is None
    make_topic(cluster_storage, own := {"max.message.bytes": "20000", "retention.bytes": "123456789"})
    assert read_topic_retention(config) == 14 * 86400, "the broker's defaults are a week each"
    append(cluster_storage, [random_record()])
    assert settings_of(cluster_storage) == own
    for seconds in (7200, 365 * 86400):
        set_topic_retention(config, seconds)
        assert read_topic_retention(config) == seconds + seconds / 30
    assert settings_of(cluster_storage) == own | {"retention.ms": "31536000000", "segment.ms": "1051200000"}


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({"retention.ms": "-1"}, math.inf),
        ({"cleanup.policy": "compact"}, math.inf),
        ({"cleanup.policy": "compact,delete", "retention.ms": "1000", "segment.ms": "500"}, 1.5),
    ],
)
def test_a_topic_that_never_deletes_has_no_end_to_its_retention(cluster_storage, settings, seconds):
    make_topic(cluster_storage, settings)
    assert read_topic_retention(cluster_storage.kafka) == seconds


def test_the_last_segment_of_an_idle_topic_leaves_the_disk(cluster_storage, services):
    make_topic(cluster_storage, {"file.delete.delay.ms": "0"})
    append(cluster_storage, [record := random_record()])

    def is_stored():
        with suppress(FileNotFoundError):  # a segment is renamed before it is deleted
            files = services.folder.glob(f"kafka/{cluster_storage.kafka.topic}-0/*.log*")
            return any(record.id.encode() in file.read_bytes() for file in files)
        return True

    assert is_stored()
    set_topic_retention(cluster_storage.kafka, 0.1)
    wait_until(lambda: not is_stored())


def test_a_denied_permission_says_what_to_set_by_hand_and_is_not_needed_after_that(cluster_storage, secure):
    def grant(operation):
        topic = ResourcePattern(ResourceType.TOPIC, secure.topic)
        acl = ACL(f"User:{USERNAME}", "*", operation, ACLPermissionType.ALLOW, topic)
        with admin_of(cluster_storage) as admin:
            admin.create_acls([acl])
            wait_until(lambda: acl in admin.describe_acls(acl)[0])

    make_topic(cluster_storage, {})
    # The first hides even whether the topic exists.
    for operation in (ACLOperation.CREATE, ACLOperation.WRITE, ACLOperation.DESCRIBE_CONFIGS):
        grant(operation)
        with pytest.raises(Unavailable, match=r"set retention\.ms=7200000 and segment\.ms=240000 on it by hand"):
            set_topic_retention(secure, 7200)
        if operation != ACLOperation.DESCRIBE_CONFIGS:
            with pytest.raises(Unavailable, match="retention is unknown; grant DescribeConfigs"):
                read_topic_retention(secure)
    set_topic_retention(cluster_storage.kafka, 7200)
    set_topic_retention(secure, 7200)
    assert read_topic_retention(secure) == 7440


@pytest.mark.parametrize("is_listening", [False, True], ids=["refusing", "silent"])
def test_retention_is_unavailable_while_the_broker_is_away(monkeypatch, is_listening):
    monkeypatch.setattr("outrider_learning.log.kafka._TIMEOUT_MS", 200)
    with socket.socket() as broker:
        broker.bind(("127.0.0.1", 0))
        if is_listening:
            broker.listen()
        config = KafkaConfig(f"127.0.0.1:{broker.getsockname()[1]}")
        for call in (read_topic_retention, partial(set_topic_retention, seconds=7200)):
            with pytest.raises(Unavailable, match="Kafka at"):
                call(config)


def test_tls_and_sasl(cluster_storage, secure):
    storage, record = replace(cluster_storage, kafka=secure), random_record()
    append(storage, [record])
    assert ids(consume(storage, 1)) == [record.id]
    for mistake in ({"password": "wrong-secret"}, {"ca_file": None}):
        with pytest.raises(Unavailable, match="Kafka at") as refusal:
            append(replace(storage, kafka=replace(secure, **mistake)), [record])
        assert "secret" not in str(refusal.value)


def test_the_consumer_counts_a_replayed_record_once_and_skips_bad_and_foreign_ones(cluster_storage, services):
    record, last = random_record(), random_record(1)
    append(cluster_storage, [record, random_record(2, fingerprint="another"), record])
    with closing(KafkaProducer(bootstrap_servers=services.kafka)) as producer:
        producer.send(cluster_storage.kafka.topic, b"not a record").get()
        producer.send(cluster_storage.kafka.topic, None, key=b"no value").get()
    append(cluster_storage, [last])
    seen = []
    consumer = LogConsumer(Deployment(cluster_storage), seen.append)
    wait_until(lambda: len(seen) == 2 and consumer.status()["lag"] == 0)
    consumer.stop()
    assert consumer.status() == {"added": 2, "unwanted": 1, "foreign": 1, "bad": 2, "lag": 0, "error": None}


def test_nothing_is_committed_while_the_buffer_cannot_take_it(any_storage, monkeypatch):
    def add_on_a_full_disk(buffer, entries):
        raise Unavailable("the disk is full")

    monkeypatch.setattr(ReplayBuffer, "add", add_on_a_full_disk)
    append(any_storage, [random_record()])
    consumer = LogConsumer(Deployment(any_storage), lambda trace: None)
    wait_until(lambda: consumer.status()["error"] == "the disk is full")
    consumer.stop()
    monkeypatch.undo()
    consumer = LogConsumer(Deployment(any_storage), lambda trace: None)
    wait_until(lambda: consumer.status()["added"] == 1)
    consumer.stop()


def test_a_log_that_nobody_reads_stays_within_its_size_and_age(storage):
    log = SqliteLog(replace(storage, retention_bytes=200_000, retention_seconds=100))
    records = [random_record(seed, reply=100) for seed in range(100)]
    evicted = log.append([*records, random_record(created=time.time() - 101)])
    log.expire()
    assert 60 < evicted < 90
    assert ids(map(decode, log.read())) == ids(records[evicted:])


def test_a_log_that_hangs_or_fails_never_blocks_the_caller_and_drops_are_counted(storage):
    release, failures = threading.Event(), [Unavailable("away")]

    class Flaky(SqliteLog):
        def append(self, records):
            release.wait()
            if failures:
                raise failures.pop()
            return super().append(records)

    writer = LogWriter(Flaky(storage), max_queued_bytes=22_000)
    records = [random_record(seed) for seed in range(50)]
    for record in records:
        writer.offer(record)
    assert writer.status() == {"logged": 0, "queued": 10, "dropped": 40, "error": None}
    release.set()
    wait_until(lambda: writer.status()["error"] == "away")
    wait_until(lambda: writer.status() == {"logged": 10, "queued": 0, "dropped": 40, "error": None})
    writer.offer(records[-1])
    writer.stop()
    assert ids(consume(storage, 11)) == ids([*records[:10], records[-1]])
