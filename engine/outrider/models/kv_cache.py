"""The memory behind the block tables: each layer's keys and values, and hidden states that are kept beside them.

Slot `block * BLOCK_SIZE + offset` holds one token. The block manager decides whose it is.
In a cache with pools, sliding layers and DeltaNet's inputs keep a block's slots in the page `window_pages[block]`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from outrider.core.batch import Array
from outrider.core.block_manager import BLOCK_SIZE
from outrider.core.page_pool import PoolSize
from outrider.models.config import CacheSpec, DeltaNetSpec, KVCacheSpec

LayerCache: TypeAlias = Any  # one layer's keys and values, in a back end's own layout


class StateLayerCache(NamedTuple):
    """A DeltaNet layer's. It keeps recent tokens' inputs, and states at the ends of a few blocks.

    A pass starts from a sequence's latest saved state, or from zeros at slot 0, and replays the inputs since.
    So a rejected draft token leaves nothing to undo. All layers share the two maps, which go by block.
    """

    inputs: Tensor  # [window pages * BLOCK_SIZE, input_width], in the cache's type
    states: Tensor  # [state pages, num_value_heads, key_dim, value_dim], in float32
    window_pages: Tensor  # in int64: the page of `inputs` that holds the block
    # In int64. 1 + p: page p has the state after the block's last token. -1 - p: a pass that computes or replays that
    # token as a committed one must save the state there. 0: neither.
    state_pages: Tensor


def is_pooled(spec: CacheSpec, window: int) -> bool:
    """Whether the layer's slots are in window pages, if those keep so many positions."""
    return isinstance(spec, DeltaNetSpec) or (spec.window is not None and spec.window <= window)


def state_shape(spec: DeltaNetSpec) -> tuple[int, int, int]:
    return spec.num_value_heads, spec.key_dim, spec.value_dim


def find_page_slots(window_pages: Array, cache_slots: Array) -> Array:
    """Returns where the window pages keep these slots of the whole cache."""
    return window_pages[cache_slots // BLOCK_SIZE] * BLOCK_SIZE + cache_slots % BLOCK_SIZE


class HiddenStateCache(ABC):
    """One hidden state for each slot of a KV cache."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # [slots, width], in bfloat16

    @abstractmethod
    def copy_slots(self, sources: Array, destinations: Array) -> None:
        """As `KVCache.copy_slots`."""

    @abstractmethod
    def read(self, slots: Sequence[int]) -> Tensor:
        """Returns a copy on the CPU, as [len(slots), width]."""


class KVCache(ABC):
    """Layers with the same spec form a group with one allocation, so that one operation moves a slot in all of them."""

    def __init__(
        self, specs: Sequence[CacheSpec], num_blocks: int, pools: PoolSize | None, device: torch.device
    ) -> None:
        """Without `pools`, each block has a page of its own for good, and no state is ever saved."""
        self.num_slots = num_blocks * BLOCK_SIZE
        self._num_pages = pools.num_pages if pools else num_blocks
        self._num_states = max(1, pools.num_states if pools else 0)
        # Both maps stay at their addresses, which graphs and recordings hold. Triton wants each of them aligned.
        self._maps = torch.zeros(2, num_blocks + num_blocks % 2, dtype=torch.int64, device=device)
        self.window_pages, self.state_pages = self._maps[:, :num_blocks]
        self.window_pages.copy_(torch.arange(num_blocks) % self._num_pages)
        # From here on, a spec has a window only if the layer is in the pool.
        specs = [
            spec
            if isinstance(spec, DeltaNetSpec) or (pools and is_pooled(spec, pools.window))
            else replace(spec, window=None)
            for spec in specs
        ]
        groups = {spec: iter(self._allocate(spec, count)) for spec, count in Counter(specs).items()}
        self.layers: list[LayerCache] = [next(groups[spec]) for spec in specs]

    @abstractmethod
    def write_pages(self, changes: Array) -> None:
        """Queues changes to the maps, as [3, changes]: 0 for window pages or 1 for states, the block, and its entry."""

    @abstractmethod
    def copy_slots(self, sources: Array, destinations: Array) -> None:
        """In every layer. Both are [sequences, moves]. A move whose source equals its destination is skipped.

        A slot that is read is never written by another sequence, or by an earlier move of the same one.
        """

    def copy_slots_with(self, states: Collection[HiddenStateCache], sources: Array, destinations: Array) -> None:
        """As `copy_slots`, and in these hidden states too."""
        self.copy_slots(sources, destinations)
        for each in states:
            each.copy_slots(sources, destinations)

    def read_states(self, states: Collection[HiddenStateCache], slots: Sequence[int]) -> Sequence[Tensor]:
        """Reads each of them. The host must already have waited for whatever writes these slots."""
        return [each.read(slots) for each in states]

    def prefault(self, blocks: range, window_pages: range) -> Iterator[None]:
        """Makes the system supply the memory of these unused blocks and pages, where it would wait for their use.

        It may overwrite them. It yields every few milliseconds, so that the caller can give up.
        """
        yield from ()

    @abstractmethod
    def allocate_hidden_states(self, width: int) -> HiddenStateCache: ...

    def _allocate(self, spec: CacheSpec, num_layers: int) -> Sequence[LayerCache]:
        if isinstance(spec, KVCacheSpec):
            return self._allocate_group(spec, num_layers, self._num_pages if spec.window else len(self.window_pages))
        inputs, states = self._allocate_states(
            (num_layers, self._num_pages * BLOCK_SIZE, spec.input_width),
            (num_layers, self._num_states, *state_shape(spec)),
        )
        return [StateLayerCache(*own, self.window_pages, self.state_pages) for own in zip(inputs, states, strict=True)]

    @abstractmethod
    def _allocate_group(self, spec: KVCacheSpec, num_layers: int, num_pages: int) -> Sequence[LayerCache]:
        """With a window, it is reached through `window_pages`. Otherwise a block is its own page."""

    @abstractmethod
    def _allocate_states(self, inputs: tuple[int, ...], states: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Takes the shapes of a group of DeltaNet layers' inputs and states."""
