"""Many requests share the caches without harming each other."""

import random

import pytest

from outrider import RequestError
from outrider.outputs import join_outputs
from tests.engine.rig import (
    PROMPT,
    assert_idle,
    assert_same_reply,
    create_engine,
    params,
    reply,
    run_to_end,
    shared_engine,
)


def random_prompt(rng, longest):
    return list(rng.randbytes(rng.randint(1, longest)))


def small_engine(target, draft, num_tokens):
    info = shared_engine(target, draft).info
    return create_engine(target, draft, kv_cache_gb=num_tokens * info.kv_cache_bytes / info.kv_cache_tokens / 2**30)


def test_perfect_draft_stays_perfect_for_each_of_16_prompts(perfect):
    rng = random.Random(0)
    prompts = [random_prompt(rng, 400) for _ in range(16)]
    for output in perfect.generate(prompts, params(speculation=4, max_tokens=60)):
        assert output.speculation.accepted == output.speculation.drafted > 25


def test_perfect_draft_keeps_its_cache_right_along_a_tree(perfect):
    output = reply(perfect, speculation={"tree": [3, 2, 2]}, max_tokens=41)
    assert (output.speculation.steps, output.speculation.drafted) == (11, 10 * (3 + 6 + 12))


def test_long_prompt_is_prefilled_in_chunks_while_others_decode(perfect):
    decoding = perfect.add_request(PROMPT, params(speculation="off"))
    perfect.step()
    long = perfect.add_request(PROMPT * 13, params(cache_salt="chunks"))
    assert [output.request_id for output in perfect.step()] == [decoding]
    assert [output.request_id for output in perfect.step()] == [decoding, long]
    run_to_end(perfect)


def test_prefix_is_reused_only_within_a_tenant_and_salt(target):
    engine = create_engine(target, target)

    def run(prompt, tenant="a", **options):
        request_id = engine.add_request(prompt, params(speculation=4, **options), tenant=tenant)
        return join_outputs(run_to_end(engine)[request_id])

    first, again = run(PROMPT), run(PROMPT)
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 32)
    assert_same_reply(engine, again, first)
    assert again.speculation == first.speculation
    assert run(PROMPT[:32]).usage.cached_tokens == 16
    assert run([*PROMPT, *first.token_ids, 1]).usage.cached_tokens == 48
    assert run([1, *PROMPT[1:]]).usage.cached_tokens == 0
    assert run(PROMPT, tenant="b").usage.cached_tokens == 0
    assert run(PROMPT, cache_salt="pepper").usage.cached_tokens == 0


def test_preempted_requests_finish_with_the_same_reply(target, noisy_draft):
    engine, rng = small_engine(target, noisy_draft, 192), random.Random(1)
    prompts = [random_prompt(rng, 40) for _ in range(10)]
    options = {"max_tokens": 90, "temperature": 0.8, "seed": 3}
    outputs = engine.generate(prompts, params(speculation={"tree": [3, 2]}, **options))
    assert engine.stats()["preemptions"] > 3
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_same_reply(engine, output, reply(shared_engine(target), prompt, speculation="off", **options))
    assert_idle(engine)


def test_one_request_can_fill_the_whole_cache(target):
    engine = small_engine(target, target, 64)
    assert engine.info.max_model_len == 64
    output = reply(engine, speculation={"tree": [4, 4]}, max_tokens=None)
    assert_same_reply(engine, output, reply(shared_engine(target), speculation="off", max_tokens=64 - len(PROMPT)))


def test_500_requests_ending_every_way_return_every_block(target, wrong_draft):
    engine, rng = small_engine(target, wrong_draft, 1024), random.Random(2)
    stops = [chr(code) for code in range(97, 123)]
    live, endings = [], []
    for _ in range(500):
        options = {"max_tokens": rng.randint(1, 20), "stop": stops, "speculation": rng.choice([4, {"tree": [3, 2]}])}
        live.append(engine.add_request(PROMPT[: rng.randint(0, 36)] + random_prompt(rng, 40), params(**options)))
        if rng.random() < 0.3:
            engine.abort(live.pop(rng.randrange(max(0, len(live) - 4), len(live))))
        if rng.random() < 0.8:
            endings += [output.finish_reason for output in engine.step()]
    run_to_end(engine)
    assert min(endings.count("stop"), endings.count("length")) > 50
    assert engine.stats()["drafted"] > engine.stats()["accepted"] == 0
    assert_idle(engine)


def test_200_leave_at_once_and_the_one_who_stays_is_served(engine):
    expected = reply(engine, speculation="off")
    stays = engine.add_request(PROMPT, params(speculation=4))
    leavers = [engine.add_request(PROMPT, params(speculation=4, max_tokens=400)) for _ in range(200)]
    early = [output for _ in range(3) for output in engine.step() if output.request_id == stays]
    for request_id in leavers:
        engine.abort(request_id)
    outputs = run_to_end(engine)
    assert list(outputs) == [stays]
    assert_same_reply(engine, join_outputs(early + outputs[stays]), expected)
    assert_idle(engine)


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        ([], {}, "prompt"),
        ([1, 9999], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([1.5], {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([1], {"logit_bias": {9999: 1}}, "logit_bias"),
        ([1], {"speculation": {"drafter": "oracle"}}, "speculation"),
    ],
)
def test_bad_request_is_refused_and_leaves_nothing_behind(perfect, prompt, options, param):
    with pytest.raises(RequestError) as refusal:
        perfect.generate([PROMPT, prompt], [params(), params(**options)])
    assert refusal.value.param == param
    assert_idle(perfect)
