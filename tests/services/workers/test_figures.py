"""The status and the metrics of a replica whose model's thread is held."""

import threading
from contextlib import contextmanager

import pytest

from outrider_services.gateway.admin import purges
from outrider_services.gateway.metrics import exposition
from outrider_services.workers import figures
from tests.services.gateway.test_metrics import scrape
from tests.services.rig import serving, wait_until
from tests.services.sockets import read_status, start_request

BODY = {"prompt": "a" * 50, "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def split(target):
    with serving(target, target, deadline=30) as rig, pytest.MonkeyPatch.context() as patch:
        patch.setattr(exposition, "LIFETIME_S", 0)
        rig.run(rig.replicas.add_draft()).result()
        wait_until(lambda: rig.replica("target")["drafters"]["model"]["available"])
        yield rig


@contextmanager
def in_one_step(rig):
    """The engine's thread stays in the first step of a request, and runs no job."""
    entered, released, step = threading.Event(), threading.Event(), rig.engine.step

    def wait_and_step():
        entered.set()
        released.wait()
        return step()

    rig.engine.step = wait_and_step
    with start_request(rig.url, BODY) as first:
        try:
            assert entered.wait(60)
            yield
        finally:
            del rig.engine.step
            released.set()
        assert read_status(first) == 200


def test_a_long_step_delays_no_scrape_and_hides_no_request(split, monkeypatch):
    before = split.replica("target")["completion_tokens"]
    with in_one_step(split):
        second = start_request(split.url, BODY)
        wait_until(lambda: scrape(split)[1]("requests_waiting") == 2)
        num_jobs, (_, total) = split.host._thread._jobs.qsize(), scrape(split)
        assert total("queued_tokens") >= 2 * 49
        assert total("figures_age_seconds", replica=split.replica("target")["replica"]) > figures.PERIOD_S
        assert [scrape(split)[1]("replica_error") for _ in range(3)] == [0] * 3
        assert split.host._thread._jobs.qsize() < num_jobs + 3  # they queued nothing, though a timer may have
        monkeypatch.setattr(figures, "_STALLED_AFTER_S", figures.PERIOD_S)
        assert "has been in one step for" in split.replica("target")["error"]
    assert read_status(second) == 200
    after = split.replica("target")  # at once, though the last steps published nothing
    assert (after["running"], after["waiting"], after["queued_tokens"], after["error"]) == (0, 0, 0, None)
    assert after["completion_tokens"] == before + 8


def test_a_held_draft_still_has_its_figures(split):
    entered, released = threading.Event(), threading.Event()
    split.replicas.running["draft"][0]._thread.post(lambda: (entered.set(), released.wait()))
    try:
        assert entered.wait(60)
        device, kernels = split.engine.info.device, split.engine.info.backend
        assert scrape(split)[1]("device_info", role="draft", device=device, kernels=kernels) == 1
    finally:
        released.set()


def test_a_purge_is_not_reported_until_the_engine_has_had_its_turn(split, monkeypatch):
    with in_one_step(split), monkeypatch.context() as patch:
        patch.setattr(purges, "_TIMEOUT_S", 1)
        refused = split.http.post("/admin/purge", json={"tenant": "default"})
        assert refused.status_code == 503
        assert "a target has not erased its part" in refused.text
    assert split.http.post("/admin/purge", json={"tenant": "default"}).status_code == 200


def test_steps_publish_by_the_clock_and_not_each_time(split, monkeypatch):
    calls, stats = [], split.engine.stats
    monkeypatch.setattr(split.engine, "stats", lambda: calls.append(1) or stats(), raising=False)
    with split.holding(), start_request(split.url, BODY):
        wait_until(lambda: len(calls) > 1)  # nobody has asked
    wait_until(lambda: not split.engine.has_work)
    monkeypatch.setattr(figures, "PERIOD_S", 3600)
    calls.clear()
    split.complete(max_tokens=20, speculation="off")
    assert calls == []
