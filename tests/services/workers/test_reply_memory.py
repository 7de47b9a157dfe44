"""Targets that share their memory of replies through a real query log and replay buffer."""

import asyncio
import heapq
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from outrider_learning.config import Storage
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.deployment.record import DeploymentRecord, Limit
from outrider_learning.serving.hooks import TargetLearning
from outrider_learning.serving.shared_replies import SharedReplies
from outrider_learning.storage.replay_feed import Cursor, Reply, ReplyBatch
from outrider_learning.supervisor.ingest import LogConsumer
from outrider_services.workers.reply_memory import ReplyMemoryUpdater
from outrider_services.workers.reply_source import ReplySource
from tests.engine.rig import PROMPT, create_engine
from tests.learning.rig import files_holding, fill, random_record
from tests.services.rig import serving, wait_until
from tests.sleeps import skip_sleeps

LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 100), "temperature": 2, "max_tokens": 46}


@pytest.fixture
def storage(tmp_path, monkeypatch):
    for name in ("_POLL_S", "_EXPIRY_PERIOD_S"):
        monkeypatch.setattr(f"outrider_services.workers.reply_memory.{name}", 0.05)
    monkeypatch.setattr("outrider_learning.supervisor.ingest._IDLE_POLL_S", 0.05)
    return Storage(tmp_path, "target", "draft")


@contextmanager
def trainer_of(rig, storage, ask_consent=lambda: frozenset(["default"])):
    deployment = Deployment(storage)
    deployment.read()
    consumer, source = LogConsumer(deployment, lambda trace: None), ReplySource(deployment, ask_consent)
    rig.replicas.running["trainer"].append(SimpleNamespace(replies=source.replies, error=lambda: None))
    try:
        yield
    finally:
        consumer.stop()


def send(rig, seed, **options):
    return rig.complete(speculation={"drafter": "lookup", "length": 8}, seed=seed, **LETTERS, **options)


def remembered(rig):
    return [status["drafters"]["lookup"]["remembered_tokens"] for status in rig.statuses("target")]


def test_targets_share_logged_replies_until_a_purge(target, storage):
    with serving(target, target, storage=storage) as rig, trainer_of(rig, storage):
        logged, unlogged = send(rig, 1), send(rig, 2, store=False)
        rig.run(rig.replicas.add_target()).result()
        wait_until(lambda: remembered(rig) == [46, 46])
        send(rig, 3)
        wait_until(lambda: remembered(rig) == [92, 92])
        assert sum(status["shared_replies"]["loaded"] for status in rig.statuses("target")) == 2
        spelled = [np.array([*each.choices[0].text.encode()], "<u2").tobytes() for each in (logged, unlogged)]
        assert [bool(files_holding(storage.state_dir, tokens)) for tokens in spelled] == [True, False]
        rig.http.post("/admin/purge", json={"tenant": "default"}).raise_for_status()
        assert remembered(rig) == [0, 0]


def test_remembered_replies_expire_on_a_server_that_logs_nothing(target, storage):
    with serving(target, storage=storage) as rig:
        send(rig, 1)
        assert (remembered(rig), rig.replica("target")["shared_replies"]) == ([46], None)
        deployment = Deployment(storage)
        deployment.add(DeploymentRecord(limits={"retention_seconds": Limit(given=time.time(), value=0.01)}))
        deployment.read()
        wait_until(lambda: remembered(rig) == [0])


def test_long_replies_are_indexed_no_faster_than_short_ones_while_requests_run(target, storage, monkeypatch):
    async def ask(*question):
        tokens = np.arange(8 + 4000, dtype="<i4") % 100
        replies = [Reply(name, "ann", b"salt", time.time(), tokens.tobytes(), 8) for name in "ab"]
        return [ReplyBatch(Cursor("buffer"), replies)]

    engine, learning, pauses = create_engine(target, kv_cache_gb=0.01), TargetLearning(storage, {}, logs=False), []
    learning.deployment.read()
    engine.add_request(PROMPT)
    skip_sleeps(monkeypatch, pauses.append)
    with ThreadPoolExecutor(1) as thread:
        updater = ReplyMemoryUpdater(engine, SimpleNamespace(call=thread.submit), learning, SimpleNamespace(ask=ask))
        asyncio.run(updater._load_batch(SharedReplies(learning.deployment)))
    assert (engine.stats()["drafters"]["lookup"]["remembered_tokens"], pauses) == (8000, [0.4, 0.4])


@pytest.mark.parametrize(("read_seconds", "calls_per_second"), [(0, 20), (0.5, 1)])
def test_the_trainers_work_has_a_bound_for_any_number_of_targets(storage, read_seconds, calls_per_second):
    async def run():
        nonlocal now
        due = [0.0] * 200
        for _ in range(600):
            now = heapq.heappop(due)
            heapq.heappush(due, now + max(2, (await source.replies("target", Cursor())).wait_seconds))
        return due

    now, source = 0.0, ReplySource(Deployment(storage), frozenset, clock=lambda: now)
    source._read = lambda *_: (ReplyBatch(Cursor()), read_seconds)
    turns = sorted(asyncio.run(run()))
    assert np.diff(turns) == pytest.approx(1 / calls_per_second)


def test_targets_that_ask_within_a_second_share_one_call_to_the_gateways(storage):
    def count(cursor):
        return len(asyncio.run(source.replies("target", cursor)).replies)

    now, answers, deployment = 0.0, [frozenset(), frozenset(["default"])], Deployment(storage)
    record = random_record()
    fill(deployment.read(), [replace(record, trace=replace(record.trace, salt_digest=bytes(32)))])
    source = ReplySource(deployment, answers.pop, clock=lambda: now)
    start = asyncio.run(source.replies("target", Cursor())).cursor
    assert [count(start) for _ in range(3)] == [1, 1, 1]
    now = 1.1
    assert count(start) == 0


@pytest.mark.full
def test_a_trainer_that_hangs_delays_no_request(target, storage, monkeypatch):
    def ask_consent():
        is_asked.set()
        may_answer.wait()
        return frozenset(["default"])

    monkeypatch.setattr("outrider_services.workers.reply_source._TIMEOUT_S", 0.2)
    is_asked, may_answer = threading.Event(), threading.Event()
    fill(storage, [random_record()])
    with serving(target, target, storage=storage) as rig, trainer_of(rig, storage, ask_consent):
        try:
            wait_until(is_asked.is_set)
            assert send(rig, 1).usage.completion_tokens == 46
            wait_until(lambda: "could not read" in (rig.replica("target")["shared_replies"]["error"] or ""))
            assert rig.replica("target")["error"] is None
        finally:
            may_answer.set()
        wait_until(lambda: rig.replica("target")["shared_replies"]["error"] is None)
