"""Runs forward passes. The rest of the engine knows a model only through this interface."""

import copy
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Protocol, Self

from outrider.batch import Batch, Segment
from outrider.cache.blocks import cache_slot
from outrider.kernels.base import Kernels
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import Decoder
from outrider.sampling import Logits


class Executor(Protocol):
    def execute(self, segments: Sequence[Segment]) -> list[Logits]:
        """Each segment's logits, as [num_logits, vocabulary]. They are valid until the next pass."""

    def keep_path(self, blocks: Sequence[int], tree_start: int, path: Sequence[int]) -> None:
        """Moves the keys and values of a path's nodes to the slots that they would have had in a chain."""


class LocalExecutor:
    """A whole model in this process."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        num_blocks: int,
        num_positions: int,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self._kernels = kernels
        self._decoder = Decoder(checkpoint, kernels, num_positions, on_progress)
        self._num_positions = num_positions
        kernels.allocate_cache(num_blocks)

    def with_weights(self, checkpoint: Checkpoint, on_progress: Callable[[float], None]) -> Self:
        """An executor to take this one's place, on the same KV cache. This one can run meanwhile."""
        twin = copy.copy(self)
        twin._kernels = self._kernels.sharing_cache()
        twin._decoder = Decoder(checkpoint, twin._kernels, self._num_positions, on_progress)
        return twin

    def execute(self, segments: Sequence[Segment]) -> list[Logits]:
        logits = self._kernels.run(self._decoder.forward, Batch(segments))
        ends = accumulate((segment.num_logits for segment in segments), initial=0)
        return [logits[start:end] for start, end in pairwise(ends)]

    def keep_path(self, blocks: Sequence[int], tree_start: int, path: Sequence[int]) -> None:
        if moves := [(node, depth) for depth, node in enumerate(path) if node != depth]:
            self._kernels.copy_cache_slots(
                [cache_slot(blocks, tree_start + node) for node, _ in moves],
                [cache_slot(blocks, tree_start + depth) for _, depth in moves],
            )
