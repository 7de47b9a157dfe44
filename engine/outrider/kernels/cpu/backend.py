"""Puts the parts of the native CPU back end together. It runs in bfloat16, on one rank."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from outrider.core.page_pool import PoolSize
from outrider.errors import StartupError
from outrider.kernels.backend import Backend, CompiledForward, Forward
from outrider.kernels.cpu.kernels import NativeKernels
from outrider.kernels.cpu.kv_cache import NativeKVCache
from outrider.kernels.cpu.layouts import find_layout
from outrider.kernels.cpu.library import MAX_HEAD_DIM, Library
from outrider.kernels.cpu.memory import padded
from outrider.kernels.cpu.packing import NativePacker
from outrider.kernels.cpu.recording import ReplayedForward
from outrider.models.config import CacheSpec, KVCacheSpec, LayerSpec, ModelConfig
from outrider.models.kv_cache import KVCache
from outrider.models.sharding import WHOLE, Shard
from outrider.models.weight_format import WeightFormat


@dataclass(frozen=True)
class NativeBackend(Backend):
    library: Library

    @property
    def is_batch_invariant(self) -> bool:
        return True

    @property
    def name(self) -> str:
        return self.library.name

    def create_kernels(self, shard: Shard = WHOLE) -> NativeKernels:
        return NativeKernels()

    def create_packer(self, pause: Callable[[], None] = lambda: None) -> NativePacker:
        return NativePacker(self.library.panel_width, pause)

    def create_cache(self, specs: Sequence[CacheSpec], num_blocks: int, pools: PoolSize | None = None) -> NativeKVCache:
        _check_head_dims(specs)  # a wider head would overrun attention's buffers
        return NativeKVCache(specs, num_blocks, pools, self.library.panel_width)

    def compile(self, forward: Forward, layers: Sequence[LayerSpec], cache: KVCache) -> CompiledForward:
        return ReplayedForward(forward, self.library, self.threads)

    def supports(self, weight_format: WeightFormat, group_size: int) -> bool:
        return find_layout(weight_format, group_size) is not None

    def check(self, configs: Iterable[ModelConfig]) -> None:
        _check_head_dims(spec for config in configs for spec in config.kv_cache)

    def cache_bytes_per_token(self, specs: Iterable[CacheSpec]) -> int:
        return super().cache_bytes_per_token(
            replace(spec, head_dim=padded(spec.head_dim)) if isinstance(spec, KVCacheSpec) else spec for spec in specs
        )

    def bytes_per_weight(self, weight_format: WeightFormat, group_size: int) -> float:
        layout = find_layout(weight_format, group_size)
        assert layout is not None
        return layout.unit_bytes / layout.unit_depth


def _check_head_dims(specs: Iterable[CacheSpec]) -> None:
    for spec in specs:
        if isinstance(spec, KVCacheSpec) and spec.head_dim > MAX_HEAD_DIM:
            raise StartupError(f"head_dim {spec.head_dim} is unsupported: the kernels take at most {MAX_HEAD_DIM}")
