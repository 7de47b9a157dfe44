"""The memory behind the block tables: each layer's keys and values, and hidden states that are kept beside them.

Slot `block * BLOCK_SIZE + offset` holds one token. The block manager decides whose it is.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from outrider.core.batch import Array
from outrider.core.block_manager import BLOCK_SIZE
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

    def __init__(self, specs: Sequence[CacheSpec], num_blocks: int) -> None:
        self.num_slots = num_blocks * BLOCK_SIZE
        groups = {
            spec: iter(
                self._allocate_states(spec, count)
                if isinstance(spec, DeltaNetSpec)
                else self._allocate_group(spec, count)
            )
            for spec, count in Counter(specs).items()
        }
        self.layers: list[LayerCache] = [next(groups[spec]) for spec in specs]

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

    def prefault(self, blocks: range) -> Iterator[None]:
        """Makes the system supply the pages of these unused blocks, where it would wait for their first use.

        It may overwrite the blocks. It yields every few milliseconds, so that the caller can give up.
        """
        yield from ()

    @abstractmethod
    def allocate_hidden_states(self, width: int) -> HiddenStateCache: ...

    @abstractmethod
    def _allocate_group(self, spec: KVCacheSpec, num_layers: int) -> Sequence[LayerCache]: ...

    @abstractmethod
    def _allocate_states(self, spec: DeltaNetSpec, num_layers: int) -> Sequence[StateLayerCache]: ...
