"""Which draft models work with a target, and what happens when one cannot help."""

import pytest
import torch

from outrider import Engine, RequestError, StartupError
from tests import tiny
from tests.engine.rig import PROMPT, assert_idle, assert_same_reply, create_engine, reply, shared_engine


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    model = tiny.build_model()
    model.resize_token_embeddings(tiny.VOCAB_SIZE + 57, mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight[tiny.VOCAB_SIZE :] *= 0.5
    return tiny.save(model, tmp_path_factory.mktemp("padded"))


@pytest.mark.parametrize("padded_side", ["target", "draft"])
def test_embeddings_padded_differently(target, padded, padded_side):
    engine = create_engine(*((padded, target) if padded_side == "target" else (target, padded)))
    options = {"temperature": 1, "seed": 0, "max_tokens": 100, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
    output = reply(engine, speculation=4, **options)
    assert_same_reply(engine, output, reply(engine, speculation="off", **options))
    assert output.speculation.accepted > 30
    assert (max(output.token_ids) >= tiny.VOCAB_SIZE) == (padded_side == "target")
    assert reply(engine, speculation={"verifier": "rejection"}, **options).speculation.accepted > 30


def test_two_swapped_ids_are_refused_with_the_reason(target, tmp_path):
    draft = tiny.save(tiny.build_model(), tmp_path, swap=(65, 66))
    with pytest.raises(StartupError, match="different tokenizer: id 65 is 'A' in the target's and 'B' in the draft's"):
        Engine(target, draft)


@pytest.mark.parametrize("draft_context", [16, *range(len(PROMPT) + 1, len(PROMPT) + 12)])
def test_request_outgrows_the_draft(target, tmp_path, draft_context):
    engine = create_engine(target, tiny.write_checkpoint(tmp_path, max_position_embeddings=draft_context))
    output = reply(engine, speculation=4)
    assert_same_reply(engine, output, reply(engine, speculation="off"))
    assert output.speculation.drafted > output.speculation.steps  # from a window, to the end
    assert_idle(engine)


def test_a_window_is_enough_for_a_target_that_looks_no_further_back(tmp_path):
    options = {"family": "mistral", "sliding_window": 8}
    short = tiny.write_checkpoint(tmp_path / "short", max_position_embeddings=40, **options)
    engine = create_engine(tiny.write_checkpoint(tmp_path / "long", **options), short, dtype="float32")
    report = reply(engine, speculation=4, max_tokens=200).speculation
    assert report.accepted == report.drafted > 140


def test_approximate_draft_changes_no_reply(target):
    engine = create_engine(target, target, draft_precision="auto")
    output = reply(engine, speculation=4, max_tokens=100)
    assert_same_reply(engine, output, reply(engine, speculation="off", max_tokens=100))
    assert output.speculation.accepted > 0.7 * output.speculation.drafted


def test_broken_draft_costs_only_speed(target, tmp_path):
    model = tiny.build_model()
    model.lm_head.weight.data.fill_(float("nan"))
    engine = create_engine(target, tiny.save(model, tmp_path))
    assert_same_reply(engine, reply(engine, speculation=4), reply(engine, speculation="off"))
    assert_idle(engine)


def test_length_without_a_draft_model_is_refused(target):
    with pytest.raises(RequestError, match="needs the drafter 'model'"):
        reply(shared_engine(target), speculation=4)
