"""Puts the Triton back end together. Triton is imported on first use, so that `check` can say if it is missing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from outrider.errors import StartupError
from outrider.kernels.backend import Backend, CompiledForward, Forward
from outrider.kernels.cuda.packing import TritonPacker
from outrider.kernels.cuda.self_check import find_fault
from outrider.kernels.reference.kv_cache import TorchKVCache
from outrider.models.config import KVCacheSpec, LayerSpec, ModelConfig
from outrider.models.kv_cache import KVCache
from outrider.models.linear_weight import WeightFormat
from outrider.models.ops import Kernels
from outrider.models.sharding import WHOLE, Shard
from outrider.step.kernels import StepKernels


@dataclass(frozen=True)
class TritonBackend(Backend):
    @property
    def name(self) -> str:
        return "triton"

    def create_step_kernels(self, num_rows: int, max_length: int, vocab_size: int) -> StepKernels:
        from outrider.kernels.cuda.step.check import check_sampling
        from outrider.kernels.cuda.step.kernels import TritonStepKernels

        kernels = TritonStepKernels(self.device, num_rows, max_length, vocab_size)
        kernels.padded_sizes = self.padded_sizes
        if self.device.type == "cuda":  # the interpreter compiles nothing
            check_sampling(kernels, self.device, self.dtype, max_length, vocab_size)
        return kernels

    def create_kernels(self, shard: Shard = WHOLE) -> Kernels:
        from outrider.kernels.cuda.kernels import TritonKernels

        return TritonKernels(shard, self.device, self.dtype)

    def create_packer(self, pause: Callable[[], None] = lambda: None) -> TritonPacker:
        return TritonPacker(self.device, self.dtype)

    def create_cache(self, specs: Sequence[KVCacheSpec], num_blocks: int) -> TorchKVCache:
        """With one block more, which the padding tokens of a graph write to."""
        return TorchKVCache(specs, num_blocks + 1, self.device, self.dtype)

    def compile(
        self,
        forward: Forward,
        layers: Sequence[LayerSpec],
        cache: KVCache,
        shard: Shard = WHOLE,
        is_reused: bool = True,
    ) -> CompiledForward:
        from outrider.kernels.cuda.forward import GraphedForward

        group, *others = {layer.num_heads // layer.num_kv_heads for layer in layers}
        if others:  # all layers share one list of attention tiles
            raise StartupError("the Triton kernels need the same number of query heads for each KV head in every layer")
        return GraphedForward(
            forward, self.device, group, cache.num_slots - 1, samples=shard.rank == 0, is_reused=is_reused
        )

    def supports(self, weight_format: WeightFormat) -> bool:
        return weight_format in TritonPacker.formats

    def check(self, configs: Iterable[ModelConfig]) -> None:
        """It does not fall back to torch by itself, because there a GPU is tens of times slower."""
        for config in configs:
            if fault := find_fault(self, config):
                raise StartupError(
                    f"the Triton kernels failed their check: {fault}; OUTRIDER_KERNELS=torch runs without them, slowly"
                )
