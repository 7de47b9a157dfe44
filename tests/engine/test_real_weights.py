"""SmolLM2 from the hub."""

import numpy as np
import pytest
import torch

from outrider import Engine
from outrider.models.hub import fetch_model
from tests.engine.rig import assert_same_reply, create_engine, oracle_logits, params, reply

pytestmark = pytest.mark.real_weights

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTIONS = ["What is the capital of France?", "Write a Python function that reverses a string."]


def chat(engine, question):
    return engine.tokenizer.encode_chat([{"role": "user", "content": question}])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [pytest.param("float32", 1e-3, marks=pytest.mark.full), ("bfloat16", 0.25)]
)
def test_logprobs_match_transformers(dtype, tolerance):
    engine = Engine(SMALL, SMALL, device="cpu", dtype=dtype, kv_cache_gb=0.1)
    prompt = chat(engine, QUESTIONS[1])
    output = reply(engine, prompt, speculation=4)
    logits = oracle_logits(fetch_model(SMALL), prompt + output.token_ids)[len(prompt) - 1 : -1]
    expected = torch.tensor(logits).log_softmax(1)
    chosen = expected[range(24), output.token_ids]
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], chosen, atol=tolerance)
    np.testing.assert_allclose(chosen, expected.amax(1), atol=tolerance)
    assert output.speculation.steps < 0.7 * len(output.token_ids)
    if engine.info.backend != "torch":
        assert_same_reply(engine, output, reply(engine, prompt, speculation="off", cache_salt="plain"))


@pytest.mark.full
def test_default_pair_is_exact_and_saves_passes():
    engine = create_engine(LARGE, SMALL, draft_precision="auto", kv_cache_gb=0.2)
    prompts = [chat(engine, question) for question in QUESTIONS]
    plain = engine.generate(prompts, params(speculation="off", ignore_eos=False))
    assert "Paris" in plain[0].text
    assert plain[0].finish_reason == "stop"
    for speculation in (4, {"tree": [2, 2, 1]}):
        for prompt, expected in zip(prompts, plain, strict=True):
            output = reply(engine, prompt, speculation=speculation, ignore_eos=False, cache_salt=str(speculation))
            assert_same_reply(engine, output, expected)
            assert output.speculation.steps < 0.7 * expected.speculation.steps
