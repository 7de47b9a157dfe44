"""Runs forward passes. The rest of the engine knows a model only through this interface."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Protocol, Self

from outrider.batch import Batch, Segment
from outrider.cache.blocks import cache_slot
from outrider.kernels.base import Kernels
from outrider.models.decoder import Decoder, WeightSource
from outrider.sampling import Row


class Executor(Protocol):
    def execute(self, segments: Sequence[Segment]) -> list[Sequence[Row]]:
        """Each segment's rows of logits, or their digests. They are valid until the next pass."""

    def keep_path(self, blocks: Sequence[int], tree_start: int, path: Sequence[int]) -> None:
        """Moves the keys and values of a path's nodes to the slots that they would have had in a chain."""


class LocalExecutor:
    """A whole model in this process."""

    def __init__(
        self,
        checkpoint: WeightSource,
        kernels: Kernels,
        num_blocks: int,
        num_positions: int,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self._kernels = kernels
        self._decoder = Decoder(checkpoint, kernels, num_positions, on_progress)
        self._num_positions = num_positions
        kernels.allocate_cache(num_blocks)

    def with_weights(self, checkpoint: WeightSource, on_progress: Callable[[float], None]) -> Self:
        """An executor to take this one's place, on the same KV cache. This one can run meanwhile."""
        twin = copy.copy(self)
        twin._kernels = self._kernels.sharing_cache()

        def report(fraction: float) -> None:
            twin._kernels.pause = partial(on_progress, fraction)
            on_progress(fraction)

        twin._decoder = Decoder(checkpoint, twin._kernels, self._num_positions, report)
        return twin

    def hand_over(self, twin: Self) -> tuple[Self, Self]:
        """The executor that now has the twin's weights, and the one that is left over."""
        return (self, twin) if self._kernels.adopt_weights(twin._kernels) else (twin, self)

    def allocate_cache(self, num_blocks: int) -> None:
        self._kernels.allocate_cache(num_blocks)

    def execute(self, segments: Sequence[Segment]) -> list[Sequence[Row]]:
        logits = self._kernels.run(self._decoder.forward, Batch(segments))
        ends = accumulate((segment.num_logits for segment in segments), initial=0)
        return [logits[start:end] for start, end in pairwise(ends)]

    def keep_path(self, blocks: Sequence[int], tree_start: int, path: Sequence[int]) -> None:
        if moves := [(node, depth) for depth, node in enumerate(path) if node != depth]:
            self._kernels.copy_cache_slots(
                [cache_slot(blocks, tree_start + node) for node, _ in moves],
                [cache_slot(blocks, tree_start + depth) for _, depth in moves],
            )
