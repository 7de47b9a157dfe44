"""The drafters that use nothing but the target: `self` and `lookahead`."""

import pytest

from outrider.speculative.drafters.layer_skip import initial_skips
from outrider.tree import TokenTree
from tests import tiny
from tests.engine.rig import PROMPT, assert_idle, assert_same_reply, create_engine, params, record_drafts, reply

SELF = {"drafter": "self", "length": 2}


def write_with_idle_layers(folder, layers):
    model = tiny.build_model(num_hidden_layers=8)
    for index in layers:
        model.model.layers[index].self_attn.o_proj.weight.data.zero_()
        model.model.layers[index].mlp.down_proj.weight.data.zero_()
    return tiny.save(model, folder)


def test_skipping_layers_that_do_nothing_is_a_perfect_draft(tmp_path):
    engine = create_engine(write_with_idle_layers(tmp_path, initial_skips(8).mlp), "self")
    output = reply(engine, max_tokens=31, speculation=SELF)

    assert output.speculation.accepted == output.speculation.drafted == 20
    assert_same_reply(engine, output, reply(engine, max_tokens=31, speculation="off"))


def test_the_search_finds_the_idle_layers_and_leaves_the_replies_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.speculative.drafters.layer_skip._CALLS_PER_TRIAL", 1)
    idle = [0, 3, 6]
    assert not set(idle) & initial_skips(8).mlp
    engine = create_engine(write_with_idle_layers(tmp_path, idle), "self")

    reply(engine, max_tokens=64, speculation=SELF, store=False)
    assert engine.stats()["drafters"]["self"]["trials"] == 0
    outputs = [reply(engine, [seed, *PROMPT], max_tokens=128, speculation=SELF) for seed in range(6)]

    assert engine.stats()["drafters"]["self"]["skipped"] == {"attention": idle, "mlp": idle}
    assert outputs[0].speculation.steps > outputs[-1].speculation.steps
    assert_same_reply(engine, outputs[0], reply(engine, [0, *PROMPT], max_tokens=128, speculation="off"))
    assert_idle(engine)


@pytest.mark.parametrize("shape", [{}, {"length": 3}], ids=["in spare rows", "fixed"])
def test_lookahead_converges_on_what_the_target_would_say(forgetful, shape):
    engine = create_engine(forgetful, "lookahead")
    seen = record_drafts(engine, "lookahead")
    output = reply(engine, max_tokens=48, speculation={"drafter": "lookahead"} | shape)

    assert_same_reply(engine, output, reply(engine, max_tokens=48, speculation="off"))
    text = PROMPT + output.token_ids
    late = [(tokens, tree) for tokens, tree in seen if len(PROMPT) + 12 < len(tokens) < len(text) - 3]
    assert late and all(tree.tokens[:3] == text[len(tokens) :][:3] for tokens, tree in late)
    assert output.speculation.accepted > 12


def test_lookahead_adds_no_tokens_to_a_busy_batch(forgetful):
    engine = create_engine(forgetful, "lookahead")
    outputs = engine.generate([[token] for token in range(20)], params(speculation={"drafter": "lookahead"}))

    assert sum(output.speculation.drafted for output in outputs) == 0


def test_lookahead_stops_adding_tokens_while_its_drafts_are_rejected(target, monkeypatch):
    monkeypatch.setattr("outrider.speculative.drafters.lookahead._merge", lambda grams, shape: TokenTree())
    engine = create_engine(target, "lookahead")
    first, second = (reply(engine, max_tokens=48, speculation={"drafter": "lookahead"}) for _ in range(2))

    assert first.speculation.drafted > second.speculation.drafted == 0


@pytest.mark.parametrize("hook", ["flush", "spare_trees", "read_predictions"])
def test_a_fault_around_the_targets_pass_ends_no_request(target, hook):
    engine = create_engine(target, "lookahead")
    setattr(engine._speculator._drafters["lookahead"], hook, lambda *_: 1 / 0)

    assert_same_reply(engine, reply(engine), reply(engine, speculation="off"))
    assert engine.stats()["controller"]["fallbacks"]["lookahead"]["failed"]
