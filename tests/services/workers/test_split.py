"""Real models on both ends of the connection between a target and a draft."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny
from tests.services.rig import serving, wait_until
from tests.services.sockets import start_request

LONG_DEADLINE_S = 30
ELSEWHERE = frozenset({"another device"})


def add_draft(rig, processors=None):
    rig.run(rig.replicas.add_draft(processors)).result()


def wait_until_bound(rig, num_drafts=1):
    def bound():
        return {target["drafters"]["model"]["replica"] for target in rig.statuses("target")}

    wait_until(lambda: None not in bound() and len(bound()) == num_drafts)


@pytest.mark.parametrize("processors", [None, ELSEWHERE], ids=["in turn", "overlapped"])
def test_the_text_is_that_of_plain_decoding(target, noisy_draft, processors):
    with serving(target, noisy_draft, deadline=LONG_DEADLINE_S) as rig:
        cold = rig.complete(speculation=3)
        assert (cold.speculation["accepted"], cold.speculation["draft_version"]) == (0, None)
        add_draft(rig, processors)
        wait_until_bound(rig)
        assert rig.replica("target")["drafters"]["model"]["overlaps"] == bool(processors)
        for options in ({}, {"temperature": 0.8, "seed": 3, "repetition_penalty": 1.2, "logit_bias": {"65": 2}}):
            options |= {"prompt": ["Once upon", "A", "x" * 100], "max_tokens": 60, "store": False}
            expected = rig.complete(speculation="off", **options)
            for speculation in ("auto", 3, {"tree": [3, 2]}):
                reply = rig.complete(speculation=speculation, **options)
                assert reply.choices == expected.choices
                assert speculation == "auto" or reply.speculation["accepted"] > 20
        wait_until(lambda: (draft := rig.replica("draft"))["free_blocks"] == draft["total_blocks"])


@pytest.mark.parametrize("processors", [None, ELSEWHERE], ids=["in turn", "overlapped"])
def test_a_window_and_a_grammar_change_no_text(target, tmp_path, processors):
    with serving(target, tiny.write_checkpoint(tmp_path, max_position_embeddings=48), deadline=LONG_DEADLINE_S) as rig:
        add_draft(rig, processors)
        wait_until_bound(rig)
        schema = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 150}}}
        for options in ({"max_tokens": 120}, {"max_tokens": 120, "response_format": schema, "ignore_eos": False}):
            expected = rig.complete(speculation="off", **options)
            assert rig.complete(**options).choices == expected.choices
            reply = rig.complete(speculation=3, **options)
            assert reply.choices == expected.choices
            assert reply.speculation["drafted"] > 2 * reply.speculation["steps"]
        assert rig.replica("target")["drafters"]["model"]["lost_connections"] == 0


def test_two_targets_share_a_draft_without_crossing_state_and_spread_over_two(target):
    with serving(target, target, deadline=LONG_DEADLINE_S) as rig:
        rig.run(rig.replicas.add_target()).result()
        add_draft(rig)
        wait_until_bound(rig)
        wait_until(lambda: len(rig.replicas.running["gateway"][0]._targets._available()) == 2)
        with ThreadPoolExecutor(16) as pool:
            replies = list(pool.map(lambda index: rig.complete(f"{index}", speculation=4, max_tokens=81), range(16)))
        assert all(engine.requests for engine in rig.replicas.engines)
        assert all(reply.speculation["accepted"] == reply.speculation["drafted"] > 0 for reply in replies)
        add_draft(rig)
        wait_until_bound(rig, 2)


def test_a_hung_draft_costs_one_deadline_and_its_late_answer_is_dropped(target):
    with serving(target, target, deadline=1) as rig:
        add_draft(rig)
        wait_until_bound(rig)
        expected, awake = rig.complete(speculation="off").choices, threading.Event()
        rig.replicas.running["draft"][0]._thread.post(awake.wait)
        for _ in range(3):
            reply = rig.complete(speculation=4)
            assert (reply.choices, reply.speculation["drafted"]) == (expected, 0)
        awake.set()
        report = wait_until(lambda: (report := rig.complete("Other", speculation=4).speculation)["drafted"] and report)
        assert report["accepted"] == report["drafted"]
        assert rig.replica("target")["drafters"]["model"]["missed_deadlines"] == 1


def test_a_draft_that_keeps_failing_fails_its_health_check_and_no_request(target):
    with serving(target, target, deadline=LONG_DEADLINE_S) as rig:
        add_draft(rig)
        expected = rig.complete(speculation="off").choices
        rig.replicas.services[0]._drafter.runners[""] = None

        def has_stopped():
            assert rig.complete(speculation=2).choices == expected
            return not rig.statuses("draft")

        wait_until(has_stopped)
        with pytest.raises(RuntimeError, match="thread has stopped"):
            rig.replicas.running["draft"][0].check_health()


def test_the_state_of_a_silent_target_expires_and_is_rebuilt(target, monkeypatch):
    monkeypatch.setattr("outrider_services.workers.draft.EXPIRY_S", 0.5)
    with serving(target, target, deadline=LONG_DEADLINE_S) as rig:
        add_draft(rig)
        wait_until_bound(rig)
        step = rig.engine.step

        def step_until_drafted():
            rig.engine.held = rig.replicas.services[0].stats()["requests"] > 0 or rig.engine.held
            return step()

        rig.engine.step = step_until_drafted
        with start_request(rig.url, {"prompt": "a", "max_tokens": 400, "ignore_eos": True, "speculation": 2}):
            wait_until(lambda: rig.engine.held and rig.replica("draft")["requests"] == 0)
            wait_until(lambda: rig.replica("target")["drafters"]["model"]["lost_connections"] == 1)
            monkeypatch.undo()
            wait_until_bound(rig)
            rig.engine.step, rig.engine.held = step, False
            wait_until(lambda: rig.num_in_engine() == 0)
        status = rig.replica("target")
        assert status["accepted"] == status["drafted"] > 200
