"""Many clients at once: some leave, and some are too many."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.services.api.rig import serving, wait_until
from tests.services.api.sockets import read_status, start_request

LONG = {"prompt": "Once", "max_tokens": 400, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
def test_200_clients_leave_and_only_their_work_stops(rig, stream):
    expected = rig.complete().choices[0].text
    idle, tokens_before = rig.replica("target"), rig.engine.num_tokens
    with ThreadPoolExecutor(1) as pool:
        with rig.holding():
            staying = pool.submit(rig.complete)
            leaving = [start_request(rig.url, LONG | {"stream": stream}) for _ in range(200)]
            wait_until(lambda: rig.num_in_engine() == 201)
            for connection in leaving:
                connection.close()
            wait_until(lambda: rig.num_in_engine() == 1)
        assert staying.result().choices[0].text == expected
    assert rig.engine.num_tokens - tokens_before == 16
    assert rig.replica("target")["free_blocks"] == idle["free_blocks"]
    assert rig.replica("target")["drafters"]["model"] == idle["drafters"]["model"]
    assert rig.replica("gateway")["requests"] == 0


def test_a_burst_gets_429s_while_health_checks_pass(target):
    with serving(target, max_requests=4) as rig:
        with rig.holding():
            admitted = [start_request(rig.url, {"prompt": "a"}) for _ in range(4)]
            wait_until(lambda: rig.num_in_engine() == 4)
            with ThreadPoolExecutor(36) as pool:
                refused = list(pool.map(lambda _: rig.http.post("/v1/completions", json={"prompt": "a"}), range(36)))
            assert {(response.status_code, response.headers["retry-after"]) for response in refused} == {(429, "1")}
            assert refused[0].json()["error"]["type"] == "rate_limit_error"
            assert rig.http.get("/health").status_code == 200
        assert [read_status(connection) for connection in admitted] == [200] * 4
        assert len(rig.complete(["a"] * 4).choices) == 4


def test_a_step_sends_one_message_for_all_streams(rig, monkeypatch):
    messages = []
    deliver = rig.host._deliver
    monkeypatch.setattr(rig.host, "_deliver", lambda updates: (messages.extend(updates.values()), deliver(updates)))
    with rig.holding():
        body = LONG | {"max_tokens": 5, "speculation": "off"}
        connections = [start_request(rig.url, body) for _ in range(8)]
        wait_until(lambda: rig.num_in_engine() == 8)
    assert [read_status(connection) for connection in connections] == [200] * 8
    assert [len(message) for message in messages] == [8] * 5
