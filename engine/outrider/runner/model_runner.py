"""Runs a whole model in this process: it owns the weights, the KV cache and the compiled forward pass."""

import copy
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
from torch import Tensor

from outrider.core.batch import Array, ForwardBatch, SequenceInput
from outrider.core.block_manager import BlockManager, cache_slot
from outrider.core.page_pool import PoolSize
from outrider.core.pooled_blocks import PooledBlockManager
from outrider.kernels.backend import Backend
from outrider.models.config import SkippedLayers
from outrider.models.decoder import NO_SKIPS, Decoder
from outrider.models.lora.adapter import Adapter
from outrider.models.lora.decoder import AdaptedDecoder
from outrider.models.lora.loader import adapt_loader
from outrider.models.weight_format import WeightFormat
from outrider.models.weight_loader import WeightLoader
from outrider.models.weights import Packed, WeightSource
from outrider.runner.base import ModelRunner
from outrider.runner.capture import capture_or_warn
from outrider.runner.eager import make_eager
from outrider.sampling.sampler import Logits

if TYPE_CHECKING:
    from outrider.models.fallback.decoder import FallbackDecoder


class LocalModelRunner:
    def __init__(
        self,
        weights: WeightSource,
        backend: Backend,
        num_blocks: int,
        num_positions: int,
        *,
        pools: PoolSize | None = None,
        quantization: WeightFormat | None = None,
        aux_layers: Collection[int] = (),
        adapters: Sequence[Adapter] = (),
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        """The inputs of the layers in `aux_layers` are kept beside the KV cache, for draft heads to read."""
        self._backend = make_eager(backend) if weights.config.transformers_class else backend
        self._shard = weights.shard
        self._config = weights.shard.narrow(weights.config)
        self._num_positions = num_positions
        self._quantization = quantization
        self._aux_layers = aux_layers
        self._adapters = adapters
        self._load(weights, on_progress, pauses=False)
        self._allocate(num_blocks, pools)

    @property
    def embedding(self) -> Packed:
        return self._decoder.embedding

    @property
    def output_layer(self) -> Sequence[Packed]:
        assert isinstance(self._decoder, Decoder)
        return self._decoder.lm_head

    def submit(self, batch: ForwardBatch) -> Array:
        return self._forward(batch)

    def copy_slots(self, sources: Array, destinations: Array) -> None:
        self.cache.copy_slots_with(self.aux_states.values(), sources, destinations)

    def write_pages(self, changes: Array) -> None:
        self.cache.write_pages(changes)

    def create_block_manager(self) -> BlockManager:
        """For the cache as it is now. With pools, it decides from then on which blocks a pass can use."""
        if self._pools is None:
            return BlockManager(self._num_blocks)
        return PooledBlockManager(self._num_blocks, self._pools, self._upload_pages)

    def execute(self, sequences: Sequence[SequenceInput], width: int | None = None) -> list[Logits]:
        return execute(self, self._backend, sequences, width)

    def read_aux_states(self, blocks: Sequence[int], positions: range) -> dict[int, Tensor]:
        """Returns one sequence's hidden states by layer, each as [len(positions), hidden_size].

        The host must have waited for the step that wrote or moved them. This does not wait for any later step.
        """
        slots = [cache_slot(blocks, position) for position in positions]
        return dict(zip(self.aux_states, self.cache.read_states(self.aux_states.values(), slots), strict=True))

    def resize_cache(self, num_blocks: int, pools: PoolSize | None = None) -> None:
        """What the old cache held is lost."""
        self._allocate(num_blocks, pools)

    def with_weights(
        self, weights: WeightSource, on_progress: Callable[[float], None], *, is_additional: bool = False
    ) -> Self:
        replacement = copy.copy(self)
        replacement._load(weights, on_progress, pauses=True)
        replacement._compile()
        if is_additional or not self._packer.can_overwrite_with(replacement._packer):
            capture_or_warn(self._backend, replacement._forward)
        return replacement

    def swap_weights(self, replacement: Self) -> tuple[Self, Self]:
        if not self._packer.can_overwrite_with(replacement._packer):
            return replacement, self
        self._packer.overwrite_with(replacement._packer)
        return self, replacement

    def with_skipped_layers(self, skips: SkippedLayers, *, is_reused: bool = True) -> Self:
        """A runner on the same weights and the same KV cache, which keeps no hidden states.

        If it `is_reused`, its graphs are captured at once, which takes too long for a step.
        """
        clone = copy.copy(self)
        clone.aux_states = {}
        clone._compile(skips)
        if is_reused:
            self._backend.capture(clone._forward)
        return clone

    def capture_in_background(self) -> None:
        """For a runner without graphs. It goes on running without them until they are ready."""
        if self._backend.padded_sizes:
            threading.Thread(target=capture_or_warn, args=(self._backend, self._forward), name="capture").start()

    def _load(self, weights: WeightSource, on_progress: Callable[[float], None], *, pauses: bool) -> None:
        """With `pauses`, progress is also reported within a large matrix, so the caller can give way to serving."""
        done = 0.0

        def report(fraction: float) -> None:
            nonlocal done
            on_progress(done := fraction)

        def pause() -> None:
            if pauses:
                on_progress(done)

        self._packer = self._backend.create_packer(pause)
        self._decoder: Decoder | FallbackDecoder
        if weights.config.transformers_class:
            from outrider.runner.fallback import load_fallback  # transformers' modules take seconds to import

            options = self._backend, self._packer, self._quantization, pause
            self._decoder = load_fallback(weights, *options, report, is_serving=pauses)
            return
        loader = WeightLoader(weights, self._packer, self._num_positions, self._quantization, pause)
        load = adapt_loader(loader, self._adapters, self._shard, self._backend.device, self._backend.dtype)
        self._decoder = (AdaptedDecoder if self._adapters else Decoder)(
            weights.config, load, shares_embedding=weights.shares_embedding, shard=self._shard, on_progress=report
        )

    def _upload_pages(self, *maps: Mapping[int, int]) -> None:
        changes = [(index, *change) for index, entries in enumerate(maps) for change in entries.items()]
        self.write_pages(self._backend.upload(np.array(changes, np.int64).T))

    def _allocate(self, num_blocks: int, pools: PoolSize | None) -> None:
        self._num_blocks, self._pools = num_blocks, pools
        self.cache = self._backend.create_cache(self._config.kv_cache, num_blocks, pools)
        width = self._config.hidden_size
        self.aux_states = {layer: self.cache.allocate_hidden_states(width) for layer in self._aux_layers}
        self._compile()
        self.graph_bytes = self._backend.capture(self._forward)

    def _compile(self, skips: SkippedLayers = NO_SKIPS) -> None:
        kernels = self._backend.create_kernels(self._shard)
        forward = partial(self._decoder.forward, kernels, self.cache, self.aux_states, skips)
        self._forward = self._backend.compile(forward, self._config.layers, self.cache)


def execute(
    runner: ModelRunner, backend: Backend, sequences: Sequence[SequenceInput], width: int | None
) -> list[Logits]:
    """Does `ModelRunner.execute`."""
    batch = backend.upload_batch(ForwardBatch.of(sequences))
    logits = backend.to_host(runner.submit(batch)[:, :width])
    edges = accumulate((sequence.num_logits for sequence in sequences), initial=0)
    return [logits[start:end] for start, end in pairwise(edges)]
