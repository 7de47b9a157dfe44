"""How a KV cache's memory is shared between blocks and pools, at published models' sizes."""

import pytest

from outrider import StartupError
from outrider.models.config import DeltaNetSpec, KVCacheSpec
from outrider.runner.memory import GIB, size_cache
from outrider.runner.pools import find_pool_cost
from tests.architectures import write_architecture
from tests.engine.rig import create_backend, create_engine

BACKEND = create_backend("torch")
GEMMA = [KVCacheSpec(4, 256, 1024)] * 29 + [KVCacheSpec(4, 256)] * 5  # Gemma 3 4B
MISTRAL = [KVCacheSpec(8, 128, 4096)] * 32
QWEN = [DeltaNetSpec(16, 32, 128, 128, 4)] * 24 + [KVCacheSpec(4, 256)] * 8  # Qwen3.5 4B


def size(specs, gib, context=32768, *, has_pools=True, free_gib=100, head_bytes=0):
    cost = find_pool_cost(BACKEND, specs, context) if has_pools else None
    return size_cache(
        free_bytes=int(free_gib * GIB),
        weight_bytes=0,
        bytes_per_token=BACKEND.cache_bytes_per_token(specs) - (cost.page_bytes // 16 if cost else 0) + head_bytes,
        max_positions=context,
        on_gpu=False,
        kv_cache_gb=gib,
        max_model_len=None,
        pool_costs={"target": cost} if cost else {},
        chunk_tokens=288,
    )


@pytest.mark.parametrize("gib", [8, 60])
@pytest.mark.parametrize(("specs", "gain"), [(GEMMA, 3), (MISTRAL, 7), (QWEN, 5)])
def test_pools_hold_several_times_the_tokens_in_the_same_memory(specs, gain, gib):
    found = size(specs, gib)
    pools = found.pools["target"]
    assert found.num_blocks >= gain * size(specs, gib, has_pools=False).num_blocks
    assert 0.97 * gib * GIB < found.num_bytes <= gib * GIB
    # Full contexts in all of the blocks would each find their pages.
    num_contexts = found.num_blocks * 16 // found.max_model_len
    assert pools.num_pages >= num_contexts * (pools.num_behind + 2)
    assert pools.num_states >= 2 * num_contexts if specs is QWEN else not pools.num_states


@pytest.mark.parametrize("gib", [1, 4, 60])
@pytest.mark.parametrize("head_kib", [0, 8, 20, 36, 120])
def test_a_long_window_keeps_most_of_the_room_for_short_requests(gib, head_kib):
    pooled, plain = (size(MISTRAL, gib, has_pools=each, head_bytes=head_kib << 10) for each in (True, False))
    assert pooled.pools["target"].num_pages >= 0.8 * plain.num_blocks
    assert pooled.num_blocks >= plain.num_blocks


@pytest.mark.parametrize(("free_gib", "context"), [(1.5, 4096), (1.05, 1024)])
def test_states_leave_a_default_cache_a_useful_context_in_little_memory(free_gib, context):
    assert size(QWEN, None, free_gib=free_gib).max_model_len >= context


def test_a_window_as_long_as_the_context_needs_no_pool():
    assert size(GEMMA, 8, context=1024) == size(GEMMA, 8, context=1024, has_pools=False)


def test_a_cache_shorter_than_the_window_loses_nothing():
    assert size(GEMMA, 0.1).num_blocks == size(GEMMA, 0.1, has_pools=False).num_blocks


def test_blocks_that_take_no_memory_are_still_bounded():
    assert size([KVCacheSpec(1, 8, 20)], 60).num_blocks == 256 * 32768 // 16


def test_a_cache_without_room_for_its_states_is_refused():
    with pytest.raises(StartupError, match="too few for one request"):
        size(QWEN, 0.1)


@pytest.mark.full
def test_an_engine_reports_the_tokens_and_the_bytes_that_its_cache_really_has(tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    engine = create_engine(write_architecture(tmp_path, "gemma3", **layers), dtype="float32", kv_cache_gb=0.002)
    info, token_bytes = engine.info, 6 * 2 * 24 * 4
    assert info.kv_cache_tokens > 2.5 * 0.002 * GIB / token_bytes
    assert sum(group.nbytes for group, _ in engine._runner.cache._groups) == info.kv_cache_bytes <= 0.002 * GIB
