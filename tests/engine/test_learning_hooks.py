"""What the engine gives the trainer, and how it takes a new draft."""

import shutil

import numpy as np
import pytest

from outrider import StartupError
from outrider.outputs import join_outputs
from outrider.trace import NUM_TOP, Verdict
from tests import tiny
from tests.engine.rig import (
    PROMPT,
    assert_idle,
    assert_same_reply,
    create_engine,
    oracle_logits,
    params,
    reply,
    run_to_end,
    shared_engine,
)


def traced(engine, **options):
    request_id = engine.add_request(PROMPT, params(**options), trace=True)
    return join_outputs(run_to_end(engine)[request_id])


@pytest.mark.parametrize("speculation", ["off", 3, {"tree": [2, 2]}, "auto"], ids=str)
def test_a_trace_has_the_targets_own_logprobs_before_penalties(engine, speculation):
    options = {"temperature": 0.9, "seed": 1, "frequency_penalty": 1.5, "logit_bias": {7: 4}, "logprobs": NUM_TOP}
    output = traced(engine, speculation=speculation, **options)
    trace = output.trace
    assert trace.tokens.tolist() == PROMPT + output.token_ids
    assert (trace.num_prompt_tokens, trace.temperature, trace.draft_version) == (len(PROMPT), 0.9, "base")
    expected = np.array([entry.top for entry in output.logprobs])
    np.testing.assert_array_equal(trace.top_ids, expected[..., 0])
    np.testing.assert_allclose(trace.top_logprobs, expected[..., 1], rtol=1e-3)


def test_verdicts_mark_where_the_draft_was_wrong_and_not_the_bonus_tokens(target, noisy_draft):
    trace = traced(shared_engine(target, noisy_draft, dtype="float32"), speculation=3, max_tokens=80).trace
    drafted = oracle_logits(noisy_draft, trace.tokens[:-1].tolist())[len(PROMPT) - 1 :].argmax(axis=1)
    tested = trace.verdicts != Verdict.UNTESTED
    np.testing.assert_array_equal(
        (trace.verdicts == Verdict.ACCEPTED)[tested], (drafted == trace.top_ids[:, 0])[tested]
    )
    assert set(trace.verdicts) == set(Verdict)
    perfect = traced(shared_engine(target, target), speculation=3, max_tokens=9).trace
    assert perfect.verdicts.tolist() == [0, 1, 1, 1, 0, 1, 1, 1, 0]


def test_nothing_is_traced_unasked_or_against_an_opt_out(target, perfect):
    assert reply(perfect).trace is None
    assert traced(perfect, store=False).trace is None
    assert traced(create_engine(target, target, learn=False)).trace is None


def test_a_swap_mid_stream_keeps_the_text_and_leaves_no_stale_cache(target, tmp_path):
    # A draft from another seed, so that its keys and values are useless to the new weights.
    engine = create_engine(target, tiny.write_checkpoint(tmp_path, seed=5))
    options = {"speculation": 4, "max_tokens": 40, "temperature": 0.8, "seed": 3}
    expected = reply(engine, **options | {"speculation": "off"})
    request_id = engine.add_request(PROMPT, params(**options))
    before = [output for _ in range(6) for output in engine.step()]
    engine.swap_draft(engine.load_draft(target, "v1"))
    swapped = join_outputs(before + run_to_end(engine)[request_id])
    assert_same_reply(engine, swapped, expected)
    assert swapped.speculation.draft_version == engine.info.draft_version == "v1"

    again, fresh = reply(engine, **options), reply(create_engine(target, target), **options)
    assert_same_reply(engine, again, expected)
    assert (again.speculation.accepted, again.speculation.steps) == (
        fresh.speculation.accepted,
        fresh.speculation.steps,
    )
    assert_idle(engine)


def test_a_running_request_keeps_its_place_in_the_drafts_cache_through_a_swap(target):
    engine = create_engine(target, target)
    request_id = engine.add_request(PROMPT, params(speculation=4, max_tokens=41))
    outputs = []
    while engine.has_work:
        outputs += engine.step()
        engine.swap_draft(engine.load_draft(target, "again"))
    assert outputs[-1].request_id == request_id
    assert outputs[-1].speculation.steps == 9


def test_a_bad_checkpoint_is_refused_and_the_old_draft_stays(target, tmp_path):
    engine = create_engine(target, target)
    poisoned = tiny.build_model()
    poisoned.model.layers[1].mlp.up_proj.weight.data[3, 3] = float("nan")
    truncated = shutil.copytree(target, tmp_path / "truncated")
    (truncated / "model.safetensors").write_bytes((target / "model.safetensors").read_bytes()[:-100])
    cases = {
        "up_proj.weight holds NaN": tiny.save(poisoned, tmp_path / "nan"),
        "is cut short": truncated,
        "intermediate_size differs": tiny.write_checkpoint(tmp_path / "wider", intermediate_size=128),
    }
    for message, folder in cases.items():
        with pytest.raises(StartupError, match=message):
            engine.load_draft(folder, "v1")
    report = reply(engine, speculation=4, max_tokens=21).speculation
    assert (report.draft_version, report.steps) == ("base", 5)
    with pytest.raises(StartupError, match="without a draft"):
        shared_engine(target).load_draft(target, "v1")
