"""32,000 tokens, on a model with one small head."""

import random
import tracemalloc

import pytest

from outrider.outputs import join_outputs
from tests import tiny
from tests.engine.rig import assert_idle, assert_same_reply, create_engine, params, reply, run_to_end

LENGTH = 32_000
SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 4096}
PROMPT = random.Random(0).choices(range(256), k=LENGTH)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Its cache holds little more than one context, and its draft's context is far shorter."""
    target = tiny.write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=32_768, **SHAPE)
    draft = tiny.write_checkpoint(tmp_path_factory.mktemp("short"), max_position_embeddings=1024, **SHAPE)
    info = create_engine(target, draft, max_model_len=64).info
    options = {"dtype": info.dtype} if info.backend == "torch" else {}
    return create_engine(
        target, draft, kv_cache_gb=info.kv_cache_bytes / info.kv_cache_tokens * 32_400 / 2**30, **options
    )


def test_prompt_logprobs_are_read_from_a_few_rows_at_a_time(engine):
    tracemalloc.start()
    try:
        output = reply(engine, PROMPT, prompt_logprobs=1, max_tokens=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(output.prompt_logprobs) == LENGTH - 1
    assert peak < LENGTH * SHAPE["vocab_size"] * 4 / 20


def test_the_draft_sees_only_its_window(engine, monkeypatch):
    drafter = engine._speculator._drafters["model"]
    submit, rows = drafter.runners[""].submit, []

    def counting(batch):
        rows.append(len(batch.tokens))
        return submit(batch)

    monkeypatch.setattr(drafter.runners[""], "submit", counting)
    output = reply(engine, PROMPT, speculation=3)
    assert_same_reply(engine, output, reply(engine, PROMPT, speculation="off"))
    assert output.speculation.drafted > 0
    assert 512 <= sum(rows) < 2048


def test_requests_that_outgrow_the_cache_together_all_finish(engine):
    room, before = engine.info.kv_cache_tokens - LENGTH, engine.stats()["preemptions"]
    length = min(room, engine.info.max_model_len - LENGTH) - 16
    options = [params(max_tokens=length, temperature=1, seed=seed, speculation="off") for seed in range(3)]
    ids = [engine.add_request(PROMPT, each) for each in options]
    outputs = run_to_end(engine)
    assert [len(join_outputs(outputs[request_id]).token_ids) for request_id in ids] == [length] * 3
    assert 0 < engine.stats()["preemptions"] - before < 10
    assert_idle(engine)
