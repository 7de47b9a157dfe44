"""What a server keeps of one tenant's requests tells nobody else about them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from outrider.sampling.grammar.trial import prepare_grammar
from outrider_services.gateway.auth import ApiKey
from tests.services.rig import serving, with_keys

PROMPT = "The account number of this customer is 1234-5678."
try_once = cache(prepare_grammar)  # each real trial starts a process


@pytest.fixture(scope="module")
def rig(target):
    with serving(target, target, with_keys([ApiKey(name, f"key-of-{name}", learn=True) for name in "abc"])) as rig:
        yield rig


@pytest.fixture
def trials(monkeypatch):
    tried = []
    monkeypatch.setattr(
        "outrider.sampling.grammar.trial_cache.prepare_grammar",
        lambda grammar: tried.append(grammar) or try_once(grammar),
    )
    return tried


def send(rig, tenant, constant=None, **fields):
    if constant:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": {"const": constant}}}
    headers = {"Authorization": f"Bearer key-of-{tenant}"}
    return rig.http.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 4} | fields, headers=headers)


def test_a_schema_that_another_tenant_has_sent_is_tried_anew(rig, trials):
    counts = [send(rig, tenant, 7).raise_for_status() and len(trials) for tenant in "aabb"]
    assert counts == [1, 1, 2, 2]


def test_a_request_whose_schema_is_compiling_at_a_purge_leaves_nothing(rig, trials, monkeypatch):
    started, may_end = threading.Event(), threading.Event()

    def try_slowly(grammar):
        started.set()
        may_end.wait(60)
        trials.append(grammar)
        return try_once(grammar)

    monkeypatch.setattr("outrider.sampling.grammar.trial_cache.prepare_grammar", try_slowly)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(send, rig, "c", 7)
        assert started.wait(60)
        rig.host._thread.call(lambda: rig.engine.forget("c")).result()
        may_end.set()
        assert waiting.result().json()["choices"][0]["text"] == "7"
    cached = [send(rig, "c", 7).json()["usage"]["prompt_tokens_details"]["cached_tokens"] for _ in range(2)]
    assert (cached, len(trials)) == ([0, 48], 2)


def test_no_name_that_a_tenant_sends_becomes_a_label(rig):
    sent = [{"speculation": {"domain": "mergers"}}, {"speculation": {"drafter": "mergers"}}, {"model": "mergers"}]
    assert [send(rig, "a", user="mergers", **fields).status_code for fields in sent] == [200, 400, 404]
    assert "mergers" not in rig.http.get("/metrics").raise_for_status().text
