"""Runs each forward pass eagerly, and copies its logits to the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from outrider.core.batch import ForwardBatch
from outrider.core.page_pool import PoolSize
from outrider.kernels.backend import Backend, CompiledForward, Forward
from outrider.kernels.reference.kernels import TorchBatch, TorchKernels
from outrider.kernels.reference.kv_cache import TorchKVCache
from outrider.kernels.reference.packing import TorchPacker
from outrider.models.config import CacheSpec, LayerSpec
from outrider.models.kv_cache import KVCache
from outrider.models.sharding import WHOLE, Shard
from outrider.models.weight_format import WeightFormat
from outrider.sampling.sampler import Logits


@dataclass(frozen=True)
class TorchBackend(Backend):
    reason: str | None = None

    @property
    def name(self) -> str:
        return "torch"

    @property
    def fallback_reason(self) -> str | None:
        return self.reason

    def create_kernels(self, shard: Shard = WHOLE) -> TorchKernels:
        return TorchKernels(shard)

    def create_packer(self, pause: Callable[[], None] = lambda: None) -> TorchPacker:
        return TorchPacker(self.device, self.dtype)

    def create_cache(self, specs: Sequence[CacheSpec], num_blocks: int, pools: PoolSize | None = None) -> TorchKVCache:
        return TorchKVCache(specs, num_blocks, pools, self.device, self.dtype)

    def compile(self, forward: Forward, layers: Sequence[LayerSpec], cache: KVCache) -> CompiledForward:
        def run(batch: ForwardBatch) -> Logits:
            with torch.no_grad():
                logits: Logits = forward(TorchBatch(batch, self.device)).cpu().numpy()
            return logits

        return run

    def supports(self, weight_format: WeightFormat, group_size: int) -> bool:
        return weight_format in TorchPacker.formats
