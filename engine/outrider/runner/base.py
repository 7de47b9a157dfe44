"""What the rest of the engine knows of a model. It does not import torch."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from outrider.core.batch import SequenceInput
from outrider.sampling.sampler import Row


class ModelRunner(Protocol):
    def execute(self, sequences: Sequence[SequenceInput]) -> list[Sequence[Row]]:
        """Runs one forward pass. Returns each sequence's logits or samples, which are valid until the next pass."""

    def compact_kv(self, blocks: Sequence[int], tree_start: int, path: Sequence[int]) -> None:
        """Moves the keys and values of a tree's accepted nodes to the slots that they would have had in a chain."""


class SwappableRunner(ModelRunner, Protocol):
    def with_weights(self, weights: Any, on_progress: Callable[[float], None]) -> Self:
        """Loads a replacement with other weights, on the same KV cache. This runner can go on running meanwhile."""

    def swap_weights(self, replacement: Self) -> tuple[Self, Self]:
        """Returns the runner that now has the replacement's weights, and the one that is left over."""
