"""What the rest of the engine knows of a model. It does not import torch."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from outrider.core.batch import Array, ForwardBatch, SequenceInput
from outrider.sampling.sampler import Logits


class ModelRunner(Protocol):
    def submit(self, batch: ForwardBatch) -> Array:
        """Queues one forward pass. Returns its logits on the device, which are valid until the next pass."""

    def copy_slots(self, sources: Array, destinations: Array) -> None:
        """Queues moves of keys, values and hidden states, as `KVCache.copy_slots` describes."""

    def execute(self, sequences: Sequence[SequenceInput], width: int | None = None) -> list[Logits]:
        """Runs a pass that the host describes, and waits. Returns each sequence's logits, cut to `width` columns."""


class SwappableRunner(ModelRunner, Protocol):
    def with_weights(self, weights: Any, on_progress: Callable[[float], None], *, is_additional: bool = False) -> Self:
        """Loads a replacement with other weights, on the same KV cache. This runner can go on running meanwhile.

        If it `is_additional`, it will serve beside this runner. Any graphs that it will need are captured here.
        """

    def swap_weights(self, replacement: Self) -> tuple[Self, Self]:
        """Returns the runner that now has the replacement's weights, and the one that is left over."""
