"""What a target does, and in which order, between a request's arrival and its first token."""

import threading

from outrider.runner.model_runner import LocalModelRunner
from tests.services.rig import wait_until


def test_the_first_token_takes_one_pass_and_reaches_the_client_before_the_next(rig, monkeypatch):
    passes, submit, has_first_token = [], LocalModelRunner.submit, threading.Event()

    def recording(runner, batch):
        if passes:
            has_first_token.wait(30)
        passes.append((runner is rig.engine._runner, len(batch.tokens), len(batch.logit_rows)))
        return submit(runner, batch)

    monkeypatch.setattr(LocalModelRunner, "submit", recording)
    options = {"max_tokens": 8, "speculation": 2, "cache_salt": "first token", "logit_bias": {ord("a"): 100}}
    chunks = rig.complete([5] * 200, stream=True, **options)
    try:
        assert next(chunks).choices[0].text == "a"
        assert passes == [(True, 200, 1)]
    finally:
        has_first_token.set()
    assert "".join(chunk.choices[0].text for chunk in chunks) == "a" * 7
    assert passes[1][0] is False  # the draft's prefill


def test_an_idle_target_prefaults_its_cache_and_gives_way_to_a_request(rig, monkeypatch):
    events = []

    def prefault_cache(should_stop):
        events.append("busy" if rig.engine.has_work else "idle")
        if len(events) == 1:
            wait_until(should_stop, 30)
            events.append("stopped")

    monkeypatch.setattr(rig.engine._engine, "prefault_cache", prefault_cache)
    rig.complete(max_tokens=4)
    wait_until(lambda: events)
    rig.complete(max_tokens=4)
    wait_until(lambda: len(events) > 2)
    assert events[:3] == ["idle", "stopped", "idle"] and "busy" not in events
