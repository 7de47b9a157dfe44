"""Models with sliding or DeltaNet layers in small pools, whose free pages hold NaN, against a roomy plain run."""

import random
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest

from outrider.builder import build_draft_server
from outrider.config import EngineConfig
from outrider.core.page_pool import PoolSize
from outrider.kernels.cpu.kv_cache import NativeKVCache
from outrider.models.kv_cache import StateLayerCache
from outrider.runner.model_runner import LocalModelRunner
from outrider.runner.pools import PoolCost
from outrider.speculative.drafters import layer_skip
from outrider.speculative.remote.client import RemoteDrafter
from tests.architectures import write_architecture
from tests.engine.rig import (
    NATIVE,
    DirectChannel,
    SteadyCost,
    assert_idle,
    assert_same_reply,
    create_engine,
    params,
    reply,
    shared_engine,
)
from tests.engine.test_random_mixes import OPTIONS, check_a_mix

PROMPT = random.Random(0).choices(range(256), k=150)
SPECULATIONS = [
    *["auto", "auto", "off", 5, {"tree": [3, 2]}, {"drafter": "lookup"}, {"drafter": "model", "length": 40}],
    *({"drafter": name} | shape for name in ("self", "lookahead") for shape in ({}, {"tree": [2, 1, 1]})),
]
FAST = NATIVE[0] if NATIVE else "torch"
full = partial(pytest.param, marks=pytest.mark.full)


@cache
def write_once(root, name, backend):
    """Each back end gets a folder of its own, since the plain engines are shared by folder."""
    return write_architecture(root / f"pooled-{name}-{backend}", name)


@pytest.fixture
def model(name, backend, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OUTRIDER_KERNELS", backend)
    return write_once(tmp_path_factory.getbasetemp(), name, backend)


def poison(cache, which, page):
    """`which` is 0 for a window page, and 1 for a state page."""
    for layer in cache.layers:
        if isinstance(layer, StateLayerCache):
            (layer.states[page] if which else layer.inputs[16 * page : 16 * page + 16]).fill_(np.nan)
        elif hasattr(layer, "slots") and not which:
            layer.slots[16 * page : 16 * page + 16] = np.nan
    for array in cache._window_arrays if isinstance(cache, NativeKVCache) and not which else ():
        array[page // 32, :, :, page % 32] = -1


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """A draft that read a wrong page would change no reply, so every pass must also give finite logits."""
    create, submit, broken = LocalModelRunner.create_block_manager, LocalModelRunner.submit, []

    def detach_and_poison(cache, which, pool, block):
        if block in pool.pages:
            poison(cache, which, pool.pages[block])
        type(pool).detach(pool, block)

    def create_poisoned(runner):
        blocks = create(runner)
        for which, pool in enumerate((blocks.pages.windows, blocks.pages.states) if blocks.unused_pages else ()):
            pool.detach = partial(detach_and_poison, runner.cache, which, pool)
            for page in range(min(pool.size, 64)):
                poison(runner.cache, which, page)
        return blocks

    def submit_and_check(runner, batch):
        broken.append(not np.isfinite(logits := submit(runner, batch)).all() and len(batch.logit_rows))
        return logits

    monkeypatch.setattr(LocalModelRunner, "create_block_manager", create_poisoned)
    monkeypatch.setattr(LocalModelRunner, "submit", submit_and_check)
    yield
    assert broken and not any(broken)


def small_pools(num_pages, num_states):
    return mock.patch.object(
        PoolCost, "size", lambda cost, *_: PoolSize(cost.window, num_pages, num_states if cost.state_bytes else 0)
    )


def plain_engine(model):
    """It has no pools, so it keeps every token, and replays DeltaNet's from the first."""
    with mock.patch("outrider.runner.loader.find_pool_cost", return_value=None):
        return shared_engine(model)


@pytest.mark.parametrize(
    ("name", "backend", "queued"),
    [
        full("gemma4-small", FAST, False),
        ("qwen3.5", FAST, True),
        full("gemma4-small", FAST, True),
        full("qwen3.5", FAST, False),
        full("phi4", FAST, True),  # every layer slides
        full("gemma4-small", "torch", True),
        full("qwen3.5", "torch", False),
    ],
)
def test_any_mix_equals_plain_decoding(model, name, queued):
    plain_engine(model)
    with small_pools(7 if name == "phi4" else 6, 8):
        engine = create_engine(model, [model, "self", "lookahead"], queued=queued, kv_cache_gb=0.002, max_model_len=128)
    check_a_mix(random.Random(1), engine, model, SPECULATIONS, [("model", model)], [*OPTIONS[:2], OPTIONS[-1]])
    stats = engine.stats()
    assert stats["preemptions"] and stats["prefix_cache_hits"]


@pytest.mark.parametrize("backend", [FAST])
@pytest.mark.parametrize(
    ("name", "queued"), [("gemma3", True), full("qwen3.5", False), full("gemma3", False), full("qwen3.5", True)]
)
def test_long_prompts_choices_and_next_turns_are_exact_and_the_draft_stays_perfect(model, queued):
    with small_pools(8, 6):
        engine = create_engine(model, model, queued=queued, kv_cache_gb=0.002)
    engine.prefault_cache()
    options = [params(temperature=1, seed=seed, max_tokens=40, speculation={"tree": [2, 1, 1]}) for seed in (1, 2)]
    replies, expected = (each.generate([PROMPT] * 2, options) for each in (engine, plain_engine(model)))
    for actual, plain in zip(replies, expected, strict=True):
        assert_same_reply(engine, actual, plain)
    assert replies[1].usage.cached_tokens == 144

    next_turn = [*PROMPT, *replies[1].token_ids, 1, 2, 3]
    engine.prefault_cache()
    actual = reply(engine, next_turn, max_tokens=60, speculation=3)
    assert_same_reply(engine, actual, reply(plain_engine(model), next_turn, max_tokens=60, speculation="off"))
    assert actual.usage.cached_tokens == 176
    assert actual.speculation.accepted == actual.speculation.drafted >= 39
    assert_idle(engine)


@pytest.mark.parametrize("backend", [FAST])
@pytest.mark.parametrize("name", ["qwen3.5"])
def test_an_interrupted_pass_leaves_no_state_that_it_never_saved(model):
    """Accepted draft tokens fill a block, which is cached before the next pass saves its state."""
    with small_pools(16, 8):
        engine = create_engine(model, model, kv_cache_gb=0.002)
    tokens = PROMPT[:30]
    request_id = engine.add_request(tokens, params(speculation=3))
    while len(tokens) <= 32:
        tokens += engine.step()[0].token_ids
    with mock.patch.object(engine._runner, "submit", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        engine.step()
    engine.abort(request_id)
    assert_same_reply(engine, *(reply(each, tokens, speculation="off") for each in (engine, plain_engine(model))))


@pytest.mark.full
@pytest.mark.parametrize("backend", [FAST])
@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_a_split_draft_stays_perfect_in_small_pools(model):
    remote = RemoteDrafter(1.0, lambda: 0.0)
    engine = create_engine(model, model, remote=remote)
    config = EngineConfig(device="cpu", dtype=engine.info.dtype, draft_precision="exact", kv_cache_gb=0.01)
    with small_pools(8, 4), mock.patch("outrider.speculative.profiler.initial_cost", SteadyCost):
        server = build_draft_server(model, "BF16", engine.info.vocab_size, engine.info.max_model_len, config)
    server._clock = lambda: 0.0
    remote.bind(DirectChannel(server), server.handshake("draft")._replace(processors=("another",)))
    expected = reply(plain_engine(model), PROMPT, max_tokens=70, speculation="off")
    for speculation in (3, {"drafter": "model"}):
        actual = reply(engine, PROMPT, max_tokens=70, speculation=speculation)
        assert_same_reply(engine, actual, expected)
        assert actual.speculation.accepted >= 45
    assert server.stats()["free_window_pages"] == 8


@pytest.mark.full
@pytest.mark.parametrize("backend", [FAST])
@pytest.mark.parametrize("name", ["gemma4-small", "qwen3.5"])
def test_the_self_drafter_still_runs_its_trials(model):
    engine = create_engine(model, "self")
    actual = reply(engine, max_tokens=5 * layer_skip._CALLS_PER_TRIAL, speculation={"drafter": "self", "length": 1})
    assert_same_reply(engine, actual, reply(plain_engine(model), max_tokens=len(actual.token_ids), speculation="off"))
    assert engine.stats()["drafters"]["self"]["trials"] >= 2
    assert_idle(engine)
