"""Several targets behind one gateway."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest

from outrider_services.gateway.targets.load_balancer import LoadBalancer
from outrider_services.rpc.socket import BlockingPeer, pack
from tests.services.rig import serving, wait_until
from tests.services.sockets import read_status, start_request


def add_target(rig):
    rig.run(rig.replicas.add_target()).result()
    wait_until(lambda: rig.replicas.running["target"][-1]._listener.peers)
    wait_until(lambda: len(rig.replicas.running["gateway"][0]._targets._available()) == len(rig.statuses("target")))


def die_after(engine, num_steps):
    step = engine.step

    def counted():
        nonlocal num_steps
        engine.broken = (num_steps := num_steps - 1) < 0
        return step()

    engine.step = counted


def streamed(rig, body):
    events = rig.http.post("/v1/completions", json=body | {"stream": True, "stream_options": {"include_usage": True}})
    *chunks, last = [json.loads(event[6:]) for event in events.text.split("\n\n")[:-2]]
    choices = [{"text": "", "tokens": []} for _ in body["prompt"]]
    for [choice] in (chunk["choices"] for chunk in chunks):
        whole = choices[choice["index"]]
        whole["text"] += choice["text"]
        whole["tokens"] += choice["logprobs"]["tokens"]
        whole["finish_reason"] = choice["finish_reason"]
    assert last["speculation"]["steps"] + last["speculation"]["accepted"] == last["usage"]["completion_tokens"]
    return choices, last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]


def test_a_reply_is_the_same_wherever_its_target_dies(target, noisy_draft):
    """A tiny model's text is full of split characters, and the stop string is held back across steps."""
    body = {"prompt": ["Once upon", "A"], "max_tokens": 24, "seed": 5, "ignore_eos": True, "logprobs": 0}
    body |= {"speculation": 2, "frequency_penalty": 0.5, "min_tokens": 4}
    with serving(target, noisy_draft, failover=60) as rig, ThreadPoolExecutor(1) as pool:
        body["stop"] = streamed(rig, body)[0][0]["text"][-7:-2]
        expected = streamed(rig, body)
        assert [choice["finish_reason"] for choice in expected[0]] == ["stop", "length"]
        for num_steps in range(8):
            die_after(rig.replicas.engines[-1], num_steps)
            reply = pool.submit(streamed, rig, body)
            wait_until(lambda: rig.http.get("/health").status_code == 503)
            add_target(rig)
            assert reply.result() == expected
        assert rig.replica("gateway")["resumed_requests"] == 8


def test_a_grammar_and_an_echo_go_on_at_another_target(target):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 6, "maxItems": 6}
    body = {"prompt": ["Once upon"], "max_tokens": 80, "seed": 5, "logprobs": 0, "echo": True, "speculation": "off"}
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    with serving(target, failover=60) as rig, ThreadPoolExecutor(1) as pool:
        expected = streamed(rig, body)
        die_after(rig.engine, 9)
        reply = pool.submit(streamed, rig, body)
        wait_until(lambda: rig.http.get("/health").status_code == 503)
        add_target(rig)
        assert reply.result() == expected
        assert len(json.loads(expected[0][0]["text"].removeprefix("Once upon"))) == 6


def test_a_request_that_kills_its_target_gets_only_one_more(target):
    with serving(target, failover=60) as rig:
        for _ in range(2):
            add_target(rig)
        for engine in rig.replicas.engines:
            die_after(engine, 1)
        with pytest.raises(openai.InternalServerError, match="second replica too"):
            rig.complete()
        assert len(rig.statuses("target")) == 1


def test_requests_spread_and_a_draining_target_finishes_its_own(target):
    with serving(target) as rig:
        add_target(rig)
        for engine in rig.replicas.engines:
            engine.held = True
        connections = [start_request(rig.url, {"prompt": "a"}) for _ in range(6)]
        wait_until(lambda: [len(engine.requests) for engine in rig.replicas.engines] == [3, 3])
        drained = rig.run(rig.host.drain())
        wait_until(lambda: len(rig.replicas.running["gateway"][0]._targets._available()) == 1)
        connections += [start_request(rig.url, {"prompt": "a"}) for _ in range(2)]
        wait_until(lambda: [len(engine.requests) for engine in rig.replicas.engines] == [3, 5])
        assert not drained.done()
        for engine in rig.replicas.engines:
            engine.held = False
        assert [read_status(connection) for connection in connections] == [200] * 8
        drained.result(60)
        assert rig.replica("gateway")["resumed_requests"] == 0


def test_a_target_that_falls_silent_is_disconnected(target, monkeypatch):
    monkeypatch.setattr("outrider_services.gateway.targets.connection._SILENCE_S", 2)
    with serving(target) as rig, rig.holding():
        monkeypatch.setattr(rig.host, "_send_heartbeat", lambda gateway: None)
        monkeypatch.setitem(rig.replicas.running, "target", [])
        with pytest.raises(openai.InternalServerError, match="no other replica came"):
            rig.complete()
        monkeypatch.undo()
        wait_until(lambda: rig.num_in_engine() == 0)


def test_a_hung_step_fails_the_health_check(target, monkeypatch):
    monkeypatch.setattr("outrider_services.workers.model_thread._HUNG_AFTER_S", 0)
    with serving(target) as rig:
        entered, released, step = threading.Event(), threading.Event(), rig.engine.step
        wait_until(lambda: rig.host._thread._busy_since is None)
        rig.host.check_health()
        rig.engine.step = lambda: (entered.set(), released.wait(), step())[-1]
        with start_request(rig.url, {"prompt": "a"}):
            entered.wait()
            with pytest.raises(RuntimeError, match="has hung"):
                rig.host.check_health()
            released.set()


def test_a_long_prefix_outweighs_some_load_but_not_much_and_only_in_its_cache_namespace():
    router, document = LoadBalancer(), list(range(1024))
    assert router.choose({"a": 1, "b": 0}, "tenant", document) == "b"
    assert router.choose({"a": 0, "b": 3}, "tenant", [*document, 1, 2]) == "b"
    assert router.choose({"a": 0, "b": 3}, "other tenant", document) == "a"
    assert router.choose({"a": 0, "b": 3}, "tenant", [0, *document]) == "a"
    assert router.choose({"a": 0, "b": 5}, "tenant", document) == "a"


def test_neither_end_of_a_connection_reads_from_a_peer_without_the_secret(rig):
    address = rig.host.address()
    with socket.create_connection((address.host, address.port)) as stranger:
        stranger.sendall(bytes(32))
        assert stranger.recv(len(pack(None))) == b""
    with pytest.raises(ConnectionError, match="is not the replica"):
        BlockingPeer(replace(address, listener_proof=bytes(32)))
