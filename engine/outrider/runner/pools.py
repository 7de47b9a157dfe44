"""Shares a KV cache's memory between its blocks and the pools of sliding and DeltaNet layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import TYPE_CHECKING

from outrider.core.block_manager import BLOCK_SIZE, count_blocks
from outrider.core.page_pool import STATES_PER_TABLE, PoolSize
from outrider.models.config import CacheSpec, DeltaNetSpec

if TYPE_CHECKING:
    from outrider.kernels.backend import Backend

_PAGES_AHEAD = 4  # of a request: for its own block, and for draft tokens
_STATES_PER_REQUEST = STATES_PER_TABLE + 1  # one is for the prefix cache
_BLOCKS_PER_CHUNK_PAGE = 8  # a small cache prefills in smaller chunks
_SHORT_WINDOW = 1024  # most requests outgrow a window up to this long


@dataclass(frozen=True)
class PoolCost:
    """Of one model's pools."""

    window: int
    page_bytes: int
    state_bytes: int

    def size(self, num_blocks: int, num_requests: float, chunk_tokens: int) -> PoolSize:
        """For so many requests that have filled their windows, beside one chunk of a prefill."""
        num_states = 1 + int(num_requests * _STATES_PER_REQUEST) if self.state_bytes else 0
        num_pages = ceil(num_requests * (count_blocks(self.window - 1) + _PAGES_AHEAD)) + num_states
        num_pages += min(count_blocks(chunk_tokens), num_blocks // _BLOCKS_PER_CHUNK_PAGE)
        return PoolSize(self.window, min(num_pages, num_blocks), num_states)

    def count_bytes(self, size: PoolSize) -> int:
        return size.num_pages * self.page_bytes + size.num_states * self.state_bytes

    @property
    def request_bytes(self) -> int:
        num_states = _STATES_PER_REQUEST if self.state_bytes else 0
        num_pages = count_blocks(self.window - 1) + _PAGES_AHEAD + num_states
        return self.count_bytes(PoolSize(self.window, num_pages, num_states))


def find_pool_cost(backend: "Backend", specs: Sequence[CacheSpec], context: int) -> PoolCost | None:
    """Returns None if every layer keeps all of a context this long."""
    from outrider.models.kv_cache import is_pooled, state_shape  # the CLI and the gateway must not import torch

    states = [spec for spec in specs if isinstance(spec, DeltaNetSpec)]
    windows = [spec.window for spec in specs if not isinstance(spec, DeltaNetSpec) and spec.window]
    reaches = [*(window for window in windows if window < context), *(spec.num_taps for spec in states)]
    if not reaches:
        return None
    window = max(2, *reaches)
    page_bytes = BLOCK_SIZE * backend.cache_bytes_per_token([spec for spec in specs if is_pooled(spec, window)])
    return PoolCost(window, page_bytes, sum(4 * prod(state_shape(spec)) for spec in states))  # in float32


def size_lone_pools(backend: "Backend", specs: Sequence[CacheSpec], num_blocks: int, context: int) -> PoolSize | None:
    """For a cache that runs one request at a time, and keeps a few prefixes."""
    cost = find_pool_cost(backend, specs, context)
    return cost.size(num_blocks, 2, context) if cost else None


@dataclass(frozen=True)
class CacheSplit:
    """The pools take about as much memory as the blocks, until every request that may run has its share.

    They always have room for as many full contexts as the blocks hold. A longer window's pool takes more in
    proportion, since a request that is shorter than the window needs a page for each of its blocks.
    """

    block_bytes: int
    costs: Mapping[str, PoolCost]  # by role
    context: int
    max_requests: int
    chunk_tokens: int

    def size_pools(self, num_blocks: int) -> dict[str, PoolSize]:
        if not self.costs:
            return {}
        weighted_bytes = sum(cost.request_bytes / max(1, cost.window / _SHORT_WINDOW) for cost in self.costs.values())
        even = num_blocks * self.block_bytes / weighted_bytes
        num_requests = max(1, min(even, self.max_requests), num_blocks / count_blocks(self.context))
        return {role: cost.size(num_blocks, num_requests, self.chunk_tokens) for role, cost in self.costs.items()}

    def count_bytes(self, num_blocks: int) -> int:
        pools = self.size_pools(num_blocks)
        return num_blocks * self.block_bytes + sum(self.costs[role].count_bytes(pools[role]) for role in pools)

    def fit_blocks(self, num_bytes: float, max_blocks: int) -> int:
        """Returns the most blocks that fit, with their pools."""
        low, high = 0, max_blocks + 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.count_bytes(middle) <= num_bytes else (low, middle)
        return low
