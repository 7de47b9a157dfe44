import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
from kafka import KafkaAdminClient, KafkaProducer
from kafka.admin import ConfigResource

from outrider_learning.buffer import ReplayBuffer
from outrider_learning.errors import Unavailable
from outrider_learning.log.backends import open_sink, open_source
from outrider_learning.log.record import decode
from outrider_learning.log.sqlite import SqliteLog
from outrider_learning.log.writer import LogWriter
from outrider_learning.trainer.intake import Intake
from tests.learning.rig import random_record
from tests.services.api.rig import wait_until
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


def test_a_lower_limit_of_the_broker_is_found_and_kept_to(cluster_storage, services):
    with closing(KafkaAdminClient(bootstrap_servers=services.kafka)) as admin:
        settings = {"configs": {"max.message.bytes": "20000"}}
        admin.create_topics({cluster_storage.kafka.topic: settings}, wait_for_metadata=True)
    append(cluster_storage, [random_record(reply=1000)])
    assert 200 < len(consume(cluster_storage, 1)[0].trace.verdicts) < 300


def test_the_topic_is_made_with_the_retention_limits(cluster_storage, services):
    append(replace(cluster_storage, retention_bytes=50 << 20, retention_seconds=7200), [random_record()])
    topic = cluster_storage.kafka.topic
    with closing(KafkaAdminClient(bootstrap_servers=services.kafka)) as admin:
        settings = admin.describe_configs([ConfigResource("topic", topic)])["topic"][topic]
    assert (settings["retention.bytes"]["value"], settings["retention.ms"]["value"]) == (str(50 << 20), "7200000")


def test_tls_and_sasl(cluster_storage, services):
    secure = replace(
        cluster_storage.kafka,
        servers=services.secure_kafka,
        tls=True,
        ca_file=services.ca_file,
        cert_file=services.cert_file,
        sasl="PLAIN",
        username=USERNAME,
        password=PASSWORD,
    )
    storage, record = replace(cluster_storage, kafka=secure), random_record()
    append(storage, [record])
    assert ids(consume(storage, 1)) == [record.id]
    for mistake in ({"password": "wrong-secret"}, {"ca_file": None}):
        with pytest.raises(Unavailable, match="Kafka at") as refusal:
            append(replace(storage, kafka=replace(secure, **mistake)), [record])
        assert "secret" not in str(refusal.value)


def test_the_intake_counts_a_replayed_record_once_and_skips_bad_and_foreign_ones(cluster_storage, services):
    record, last = random_record(), random_record(1)
    append(cluster_storage, [record, random_record(2, fingerprint="another"), record])
    with closing(KafkaProducer(bootstrap_servers=services.kafka)) as producer:
        producer.send(cluster_storage.kafka.topic, b"not a record").get()
        producer.send(cluster_storage.kafka.topic, None, key=b"no value").get()
    append(cluster_storage, [last])
    seen = []
    intake = Intake(cluster_storage, ReplayBuffer(cluster_storage), seen.append)
    wait_until(lambda: len(seen) == 2 and intake.status()["lag"] == 0)
    intake.stop()
    assert intake.status() == {"added": 2, "unwanted": 1, "foreign": 1, "bad": 2, "lag": 0, "error": None}


def test_nothing_is_committed_while_the_buffer_cannot_take_it(any_storage):
    class FullDisk(ReplayBuffer):
        def add(self, entries):
            raise Unavailable("the disk is full")

    append(any_storage, [random_record()])
    intake = Intake(any_storage, FullDisk(any_storage), lambda trace: None)
    wait_until(lambda: intake.status()["error"] == "the disk is full")
    intake.stop()
    intake = Intake(any_storage, ReplayBuffer(any_storage), lambda trace: None)
    wait_until(lambda: intake.status()["added"] == 1)
    intake.stop()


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

    writer = LogWriter(lambda: Flaky(storage), max_queued_bytes=22_000)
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
