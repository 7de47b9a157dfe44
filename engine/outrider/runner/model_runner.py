"""Runs forward passes. The rest of the engine knows a model only through this interface."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Protocol, Self

from torch import Tensor

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.core.block_manager import cache_slot
from outrider.models.decoder import Decoder, Skips, WeightSource
from outrider.models.ops import Kernels, Weights
from outrider.sampling.sampler import Row


class ModelRunner(Protocol):
    def execute(self, sequences: Sequence[SequenceInput]) -> list[Sequence[Row]]:
        """Each segment's rows of logits, or their digests. They are valid until the next pass."""

    def compact_kv(self, blocks: Sequence[int], tree_start: int, path: Sequence[int]) -> None:
        """Moves the keys and values of a path's nodes to the slots that they would have had in a chain."""


class LocalModelRunner:
    """A whole model in this process."""

    def __init__(
        self,
        checkpoint: WeightSource,
        kernels: Kernels,
        num_blocks: int,
        num_positions: int,
        on_progress: Callable[[float], None] = lambda fraction: None,
        taps: Collection[int] = (),
    ) -> None:
        """The hidden states of the layers in `taps` are kept beside the KV cache, slot for slot."""
        self._kernels = kernels
        self._tapped_layers = taps
        self._decoder = Decoder(checkpoint, kernels, num_positions, on_progress)
        self._num_positions = num_positions
        self._allocate(num_blocks)

    @property
    def features(self) -> Mapping[int, Tensor]:
        return self._decoder.taps

    @property
    def embedding(self) -> Weights:
        return self._decoder.embedding

    def skipping(self, skips: Skips, *, is_reused: bool = True) -> Self:
        """On the same weights and the same KV cache."""
        twin = copy.copy(self)
        twin._kernels = self._kernels.sharing_cache()
        twin._kernels.is_reused = is_reused
        twin._decoder = self._decoder.skipping(twin._kernels, skips)
        return twin

    def with_weights(self, checkpoint: WeightSource, on_progress: Callable[[float], None]) -> Self:
        """An executor to take this one's place, on the same KV cache. This one can run meanwhile."""
        twin = copy.copy(self)
        twin._kernels = self._kernels.sharing_cache()

        def report(fraction: float) -> None:
            twin._kernels.pause = partial(on_progress, fraction)
            on_progress(fraction)

        twin._decoder = Decoder(checkpoint, twin._kernels, self._num_positions, report)
        return twin

    def swap_weights(self, twin: Self) -> tuple[Self, Self]:
        """The executor that now has the twin's weights, and the one that is left over."""
        return (self, twin) if self._kernels.adopt_weights(twin._kernels) else (twin, self)

    def allocate_cache(self, num_blocks: int) -> None:
        self._allocate(num_blocks)

    def execute(self, sequences: Sequence[SequenceInput]) -> list[Sequence[Row]]:
        return split_by_sequence(self._kernels.run(self._decoder.forward, ForwardBatch(sequences)), sequences)

    def compact_kv(self, blocks: Sequence[int], tree_start: int, path: Sequence[int]) -> None:
        if moves := [(node, depth) for depth, node in enumerate(path) if node != depth]:
            sources = [cache_slot(blocks, tree_start + node) for node, _ in moves]
            destinations = [cache_slot(blocks, tree_start + depth) for _, depth in moves]
            self._kernels.copy_cache_slots(sources, destinations)
            for table in self.features.values():
                self._kernels.copy_table_rows(table, sources, destinations)

    def read_features(self, blocks: Sequence[int], slots: range) -> dict[int, Tensor]:
        rows = [cache_slot(blocks, slot) for slot in slots]
        return {layer: self._kernels.read_table(table, rows) for layer, table in self.features.items()}

    def _allocate(self, num_blocks: int) -> None:
        self._kernels.allocate_cache(num_blocks)
        width = self._kernels.config.hidden_size
        self._decoder.taps = {layer: self._kernels.create_table(width) for layer in self._tapped_layers}


def split_by_sequence(logits: Sequence[Row], sequences: Sequence[SequenceInput]) -> list[Sequence[Row]]:
    ends = accumulate((sequence.num_logits for sequence in sequences), initial=0)
    return [logits[start:end] for start, end in pairwise(ends)]
