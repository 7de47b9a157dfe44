"""What the runners of draft heads have in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Self

from outrider.core.batch import Array, ForwardBatch, SequenceInput
from outrider.kernels.backend import Backend, CompiledForward
from outrider.models.blocks.basic import project
from outrider.models.kv_cache import HiddenStateCache
from outrider.models.ops import Activations, Kernels
from outrider.models.weight_format import WeightFormat
from outrider.models.weight_loader import WeightLoader
from outrider.models.weights import Loader, Packed
from outrider.runner.capture import capture_or_warn
from outrider.runner.model_runner import execute
from outrider.sampling.sampler import Logits
from outrider.speculative.heads.checkpoint import HeadWeights
from outrider.speculative.heads.config import HeadConfig


class OutputLayer:
    def __init__(self, head: HeadConfig, load: Loader) -> None:
        self._epsilon = head.model.norm_epsilon
        self._norm = load.norm("norm", head.model.hidden_size)
        self._lm_head = load.output_layer("lm_head", head.draft_vocab_size, head.model.hidden_size)

    def forward(self, ops: Kernels, *hidden: Activations) -> Activations:
        """Each [tokens, hidden_size] -> [tokens, draft_vocab_size], side by side."""
        normed = [ops.rms_norm(each, self._norm, self._epsilon) for each in hidden]
        return ops.output_layer(partial(self._compute_logits, ops), *normed)

    def _compute_logits(self, ops: Kernels, *normed: Activations) -> Activations:
        return reduce(ops.concat, (project(ops, each, self._lm_head) for each in normed))


class HeadRunner(ABC):
    vocabulary: Array  # the target's token id for each column of the logits

    def __init__(
        self,
        weights: HeadWeights,
        backend: Backend,
        num_blocks: int,
        aux_states: Mapping[int, HiddenStateCache],
        target_embedding: Packed,
        quantization: WeightFormat | None,
        target_output_layer: Sequence[Packed] | None = None,
    ) -> None:
        """`aux_states` are the target's hidden states, by layer. Its output layer is given if it is loaded whole."""
        self._head = weights.head
        self._backend = backend
        self._aux_states = [aux_states[layer] for layer in weights.head.aux_layers]
        self._target_embedding = target_embedding
        self._target_output_layer = target_output_layer
        self._quantization = quantization
        self._num_blocks = num_blocks
        self._cache = backend.create_cache(weights.head.kv_cache, num_blocks)
        self._load(weights, lambda: None)
        for forward in self._passes:
            backend.capture(forward)

    def submit(self, batch: ForwardBatch) -> Array:
        return self._forward(batch)

    def copy_slots(self, sources: Array, destinations: Array) -> None:
        self._cache.copy_slots(sources, destinations)

    def execute(self, sequences: Sequence[SequenceInput], width: int | None = None) -> list[Logits]:
        return execute(self, self._backend, sequences, width)

    def with_weights(
        self, weights: HeadWeights, on_progress: Callable[[float], None], *, is_additional: bool = False
    ) -> Self:
        replacement = copy.copy(self)
        replacement._load(weights, partial(on_progress, 0.0))
        if is_additional or not self._packer.can_overwrite_with(replacement._packer):
            for forward in replacement._passes:
                capture_or_warn(self._backend, forward)
        return replacement

    def swap_weights(self, replacement: Self) -> tuple[Self, Self]:
        """Not always in place on a GPU either: one of two versions may have an embedding of its own."""
        if not self._packer.can_overwrite_with(replacement._packer):
            return replacement, self
        self._packer.overwrite_with(replacement._packer)
        self.vocabulary = replacement.vocabulary
        return self, replacement

    @abstractmethod
    def _build(self, weights: HeadWeights, load: Loader) -> CompiledForward:
        """Loads the head's network. Returns its forward pass, which gives logits over the head's own vocabulary."""

    def _load(self, weights: HeadWeights, pause: Callable[[], None]) -> None:
        self._packer = self._backend.create_packer(pause)
        self._passes: list[CompiledForward] = []
        self.vocabulary = self._backend.upload(weights.read_vocabulary().long().numpy())
        self._forward = self._build(weights, self._create_loader(weights, pause))

    def _create_loader(self, weights: HeadWeights, pause: Callable[[], None]) -> Loader:
        return WeightLoader(weights, self._packer, weights.config.max_positions, self._quantization, pause)

    def _compile(self, forward: Callable[..., Activations], *arguments: Any) -> CompiledForward:
        """`forward` takes the kernels, these arguments, and the batch."""
        bound = partial(forward, self._backend.create_kernels(), *arguments)
        self._passes.append(self._backend.compile(bound, self._head.model.layers, self._cache))
        return self._passes[-1]
