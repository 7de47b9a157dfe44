"""Decides how large the KV cache and the context are, before any weight is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from outrider.core.block_manager import BLOCK_SIZE, MAX_CACHED_NODES, count_blocks
from outrider.core.page_pool import PoolSize
from outrider.errors import StartupError
from outrider.params import MAX_BIASED_TOKENS
from outrider.runner.pools import CacheSplit, PoolCost

GIB = 1 << 30
_WORKING_MEMORY = GIB // 2  # activations, and one layer's weights while they are packed
_DEFAULT_CPU_CACHE = 4 * GIB
_DEFAULT_CPU_SHARE, _DEFAULT_GPU_SHARE = 0.25, 0.5  # of what the weights leave; the rest is for training and neighbours
_OWN_GPU_SHARE = 0.9
_FRAGMENTATION = 0.02  # of a GPU's free memory, which is never filled
_DEFAULT_MAX_CONTEXTS = 256  # a small model needs no more than this many full contexts, unless more requests may run
_MIN_STATE_CONTEXT = 4096  # tokens that a default cache with DeltaNet states holds, if the memory is there
_ROW_OPTIONS = 64  # words of a request's row, with its padding


@dataclass(frozen=True)
class CacheSize:
    num_blocks: int
    max_model_len: int
    pools: Mapping[str, PoolSize] = field(default_factory=dict)  # by role, of the models that have any
    num_bytes: int = 0


def count_request_bytes(num_rows: int, vocab_size: int, num_caches: int, max_length: int) -> int:
    """Returns a bound on what a GPU holds for its running requests: their rows, and a block table for each cache."""
    row = 4 * (_ROW_OPTIONS + MAX_BIASED_TOKENS + vocab_size + max_length)
    table = 8 * (count_blocks(max_length + 1 + MAX_CACHED_NODES) + 1)
    return num_rows * (row + num_caches * table)


def count_withheld_bytes(free_bytes: int, total_bytes: int, utilization: float) -> int:
    """Returns how much of a GPU's free memory must stay free, if the engine may fill that share of its total."""
    return int(max(free_bytes - utilization * total_bytes, _FRAGMENTATION * free_bytes))


def size_cache(
    *,
    free_bytes: int,
    weight_bytes: int,
    bytes_per_token: int,
    max_positions: int,
    on_gpu: bool,
    kv_cache_gb: float | None,
    max_model_len: int | None,
    owns_gpu: bool = False,
    working_bytes: int = _WORKING_MEMORY,
    max_requests: int = _DEFAULT_MAX_CONTEXTS,
    withheld_bytes: int | None = None,
    pool_costs: Mapping[str, PoolCost] | None = None,
    chunk_tokens: int = 0,
) -> CacheSize:
    """With `withheld_bytes`, so much of the free memory stays free, and by default the cache fills the rest.

    `bytes_per_token` leaves out the layers that are in pools. `chunk_tokens` is the most that a pass prefills.
    """
    if max_model_len is not None and not 2 <= max_model_len <= max_positions:
        raise StartupError(f"max_model_len must be from 2 to the model's {max_positions}, not {max_model_len}")
    if kv_cache_gb is not None and not 0 < kv_cache_gb < float("inf"):
        raise StartupError(f"kv_cache_gb must be a positive number, not {kv_cache_gb}")
    context = max_model_len or max_positions
    split = CacheSplit(bytes_per_token * BLOCK_SIZE, pool_costs or {}, context, max_requests, chunk_tokens)
    useful_blocks = max(_DEFAULT_MAX_CONTEXTS, max_requests) * count_blocks(context)
    needed_blocks = count_blocks(max_model_len or 1)
    free_bytes -= withheld_bytes or 0
    spare_bytes = free_bytes - weight_bytes - working_bytes

    if kv_cache_gb is None:
        gpu_share = 1 if withheld_bytes is not None else _OWN_GPU_SHARE if owns_gpu else _DEFAULT_GPU_SHARE
        share = spare_bytes * gpu_share if on_gpu else min(spare_bytes * _DEFAULT_CPU_SHARE, _DEFAULT_CPU_CACHE)
        if any(cost.state_bytes for cost in split.costs.values()):  # one request's states can take the whole share
            share = max(share, min(spare_bytes, split.count_bytes(count_blocks(min(context, _MIN_STATE_CONTEXT)))))
        num_blocks = max(needed_blocks, split.fit_blocks(share, useful_blocks))
    else:
        # If every layer slides, a block takes no memory but the host's records of it.
        max_blocks = int(kv_cache_gb * GIB // split.block_bytes) if split.block_bytes else useful_blocks
        num_blocks = split.fit_blocks(kv_cache_gb * GIB, max_blocks)
        if num_blocks < needed_blocks:
            raise StartupError(
                f"a KV cache of {kv_cache_gb:g} GiB holds {num_blocks * BLOCK_SIZE} tokens, too few for one request "
                f"of {max_model_len or BLOCK_SIZE}: raise kv_cache_gb or lower max_model_len"
            )
    if (num_bytes := split.count_bytes(num_blocks)) > spare_bytes:
        free = f"{free_bytes / GIB:.1f} GiB is free" + " within gpu_memory_utilization" * (withheld_bytes is not None)
        raise StartupError(
            f"too little memory: {free}, but the weights take {weight_bytes / GIB:.1f}, "
            f"the KV cache {num_bytes / GIB:.1f} and working space {working_bytes / GIB:.1f}"
        )
    length = max_model_len or min(max_positions, num_blocks * BLOCK_SIZE)
    return CacheSize(num_blocks, length, split.size_pools(num_blocks), num_bytes)
