"""Heads, the shipped MTP layer, adapters, choices and resumed replies together, on a target in small pools."""

import random
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest

from outrider.outputs import Resumption, join_outputs
from tests.adapters import write_adapter
from tests.architectures import write_architecture
from tests.engine.rig import assert_idle, assert_same_reply, create_engine, params
from tests.engine.test_pooled_caches import FAST, PROMPT, poisoned, small_pools  # noqa: F401
from tests.heads import write_own_head
from tests.mtp_layers import write_with_mtp

SPECULATIONS = [
    *["auto", "auto", "off", {"drafter": "model", "length": 20}, {"drafter": "lookahead"}],
    *({"drafter": name} | shape for name in ("mtp", "eagle", "medusa", "self") for shape in ({}, {"tree": [2, 2, 1]})),
]


@pytest.mark.full
@pytest.mark.parametrize("queued", [False, True], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small", "gpt-oss"])
def test_any_mix_equals_plain_decoding(name, queued, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_KERNELS", FAST)
    model, is_hybrid = tmp_path / "target", name == "qwen3.5-moe"
    write_with_mtp(model, "experts") if is_hybrid else write_architecture(model, name)
    mtp = "mtp" if is_hybrid else write_own_head(tmp_path / "mtp", "mtp", model)
    drafts = [model, mtp, *(write_own_head(tmp_path / each, each, model) for each in ("eagle", "medusa"))]
    adapters = {"tuned": write_adapter(tmp_path / "tuned", model, r".*\.(q|o|out)_proj|.*in_proj_qkv")}
    options = {"lora_modules": adapters, "kv_cache_gb": 0.01, "max_model_len": 256}
    with mock.patch("outrider.runner.loader.find_pool_cost", return_value=None):
        plain = create_engine(model, **options)
    with small_pools(12, 10):
        engine = create_engine(model, [*drafts, "self", "lookahead"], queued=queued, **options)

    rng, prompts, expected, outputs = random.Random(name), [PROMPT[:70]], {}, defaultdict(list)
    while len(expected) < 36 or engine.has_work:
        if len(expected) < 36 and rng.random() < 0.25:
            prompt = rng.choice(prompts)[: rng.choice([32, 49, 120])] + rng.choices(b"abc", k=rng.choice([0, 1, 20]))
            shared = {"lora": rng.choice([None, "tuned"]), "prompt_logprobs": rng.choice([None] * 7 + [1])}
            for seed in range(rng.choice([1, 1, 3])):
                own = params(temperature=1, seed=seed, max_tokens=rng.choice([2, 20, 40]), **shared)
                [whole] = plain.generate([prompt], replace(own, speculation="off"))
                count = rng.choice([0, 0, 0, own.max_tokens - 1]) * (own.prompt_logprobs is None)
                own, resume = replace(own, speculation=rng.choice(SPECULATIONS)), Resumption(whole.token_ids[:count])
                expected[engine.add_request(prompt, own, tenant=rng.choice("aab"), resume=resume)] = whole, count
                prompts.append(prompt + whole.token_ids)
        if rng.random() < 0.01:
            engine.forget("b")
        for output in engine.step():
            outputs[output.request_id].append(output)

    for request_id, (whole, count) in expected.items():
        actual = join_outputs(outputs[request_id])
        if count:
            assert actual.token_ids == whole.token_ids[count:]
        else:
            assert_same_reply(engine, actual, whole)
    assert_idle(engine)
    stats = engine.stats()
    assert stats["prefix_cache_hits"] and stats["drafted"]
    assert not any("failed" in reasons for reasons in stats["controller"]["fallbacks"].values())
