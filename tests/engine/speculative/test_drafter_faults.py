"""A drafter that fails, in any hook, costs speed and nothing else."""

import logging

import pytest

from outrider import Engine
from outrider.outputs import join_outputs
from outrider.speculative.drafters.base import Drafter, DraftOutput
from outrider.speculative.remote.messages import PROTOCOL_VERSION
from outrider.tree import ROOT, TokenTree
from tests.engine.rig import assert_idle, assert_same_reply, create_engine, reply, run_to_end
from tests.engine.speculative.simulator import H100_8B, Simulation

HOOKS = [name for name, value in vars(Drafter).items() if callable(value) and not name.startswith("_")]


class Panic(BaseException):
    """As a Rust library raises."""


def failing(calls, kind=ValueError):
    def hook(*_):
        calls.append(True)
        raise kind("broken on purpose")

    return hook


@pytest.mark.parametrize("hook", HOOKS)
def test_a_fault_in_any_hook_changes_no_reply_and_is_logged_once(target, hook, caplog):
    engine, calls = create_engine(target, target), []
    expected, drafter = reply(engine, speculation="off"), engine._speculator._drafters["model"]
    setattr(drafter, hook, failing(calls, Panic if hook == "submit" else ValueError))
    for speculation in (3, "auto"):
        assert_same_reply(engine, reply(engine, speculation=speculation), expected)
    engine.forget_replies()
    engine.forget("")
    stats = engine.stats()
    assert calls
    assert stats["error"] == "the model drafter failed: broken on purpose"
    assert stats["controller"]["fallbacks"]["model"]["failed"]
    assert [record.levelno for record in caplog.records if record.exc_info] == [logging.ERROR]
    if hook != "release":
        assert_idle(engine)


@pytest.mark.parametrize(
    "tree",
    [([10**6], [ROOT], [0.5]), ([-1], [ROOT], [0.5]), ([1, 2], [ROOT, 1], [0.5, 0.5]), ([1], [ROOT], [float("nan")])],
)
def test_an_impossible_tree_never_reaches_the_device(target, tree):
    engine = create_engine(target)
    engine._speculator._drafters["lookup"].collect = lambda: DraftOutput(
        dict.fromkeys(engine._requests, TokenTree(*tree))
    )
    assert_same_reply(engine, reply(engine), reply(engine, speculation="off"))
    assert "outside the vocabulary" in engine.stats()["error"]


def test_a_drafter_that_cannot_remember_a_reply_ends_no_request(target):
    engine, calls = create_engine(target), []
    engine._speculator._drafters["lookup"].remember = failing(calls)
    assert_same_reply(engine, reply(engine), reply(engine, speculation="off"))
    assert calls
    assert engine.stats()["error"] == "the lookup drafter failed: broken on purpose"


def test_a_drafter_that_keeps_failing_is_asked_ever_more_rarely_and_comes_back(monkeypatch):
    simulation, calls = Simulation(H100_8B), []
    monkeypatch.setattr(simulation.drafters["model"], "submit", failing(calls))
    simulation.add(0, 3, max_tokens=2000)
    for _ in range(200):
        simulation.engine.step()
    assert len(calls) == 8
    assert simulation.engine.stats()["controller"]["fallbacks"]["model"]["failed"] == 199
    monkeypatch.undo()
    [outputs] = run_to_end(simulation.engine).values()
    assert join_outputs(outputs).speculation.accepted > 500
    assert simulation.engine.stats()["error"] is None


@pytest.mark.parametrize(
    ("hook", "forget"), [("forget_all", Engine.forget_replies), ("forget", lambda engine: engine.forget(""))]
)
def test_a_drafter_that_cannot_forget_never_drafts_again(target, hook, forget):
    engine, speculation = create_engine(target), {"drafter": "lookup", "length": 3}
    reply(engine)
    assert reply(engine, speculation=speculation).speculation.accepted > 10
    setattr(engine._speculator._drafters["lookup"], hook, failing([]))
    forget(engine)
    assert reply(engine, speculation=speculation, max_tokens=300).speculation.drafted == 0
    assert "lookup" in engine.stats()["error"]


@pytest.mark.parametrize(
    "message", [bytes([PROTOCOL_VERSION]) + b"nonsense", b"\xff", "no message"], ids=["bytes", "version", "object"]
)
def test_a_draft_replica_that_sends_nonsense_is_dropped_and_another_is_used(message):
    simulation = Simulation(H100_8B, split=True)
    simulation.add(0, 4, max_tokens=1000)
    simulation.bind(0.003).receive = lambda timeout: message
    simulation.engine.step()  # a GPU's outputs come a step later
    assert [len(simulation.engine.step()[0].token_ids) for _ in range(5)] == [1] * 5
    assert simulation.engine.stats()["drafters"]["model"]["lost_connections"] == 1
    simulation.bind(0.003)
    assert sum(len(simulation.engine.step()[0].token_ids) for _ in range(10)) > 20
