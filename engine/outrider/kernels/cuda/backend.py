"""Puts the Triton back end together. Triton is imported on first use, so that `check` can say if it is missing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from outrider.core.page_pool import PoolSize
from outrider.errors import StartupError, first_line
from outrider.kernels.backend import Backend, CompiledForward, Forward
from outrider.kernels.cuda.packing import TritonPacker
from outrider.kernels.cuda.quantized.layout import estimate_bytes_per_weight
from outrider.kernels.cuda.self_check import find_fault, refuse
from outrider.kernels.reference.kv_cache import upload
from outrider.models.config import CacheSpec, LayerSpec, ModelConfig
from outrider.models.kv_cache import KVCache
from outrider.models.ops import Kernels
from outrider.models.sharding import WHOLE, Shard
from outrider.models.weight_format import CODES, WeightFormat
from outrider.step.kernels import StepKernels

# Beyond the last, a pass is long enough to hide the launching of its kernels.
GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


@dataclass(frozen=True)
class TritonBackend(Backend):
    deterministic: bool = False

    @property
    def name(self) -> str:
        return "triton"

    @property
    def is_batch_invariant(self) -> bool:
        return self.deterministic

    @property
    def padded_sizes(self) -> tuple[int, ...]:
        return GRAPH_SIZES

    def upload(self, values: NDArray[Any]) -> Tensor:
        return upload(values, self.device)

    def to_host(self, values: Tensor) -> NDArray[Any]:
        """Half precision comes back as float32, since NumPy has no bfloat16."""
        host = values.cpu()
        return (host.float() if host.is_floating_point() and host.itemsize < 4 else host).numpy()

    def create_step_kernels(self, num_rows: int, max_length: int, vocab_size: int) -> StepKernels:
        from outrider.kernels.cuda.step.check import check_sampling
        from outrider.kernels.cuda.step.kernels import TritonStepKernels

        kernels = TritonStepKernels(self.device, num_rows, max_length, vocab_size)
        kernels.padded_sizes = self.padded_sizes
        if self.device.type == "cuda":  # the interpreter compiles nothing
            check_sampling(kernels, self.device, self.dtype, max_length, vocab_size)
        return kernels

    def create_kernels(self, shard: Shard = WHOLE) -> Kernels:
        from outrider.kernels.cuda.invariant.kernels import InvariantKernels
        from outrider.kernels.cuda.kernels import TritonKernels

        return (InvariantKernels if self.deterministic else TritonKernels)(shard, self.dtype)

    def create_packer(self, pause: Callable[[], None] = lambda: None) -> TritonPacker:
        return TritonPacker(self.device, self.dtype, pause)

    def create_cache(self, specs: Sequence[CacheSpec], num_blocks: int, pools: PoolSize | None = None) -> KVCache:
        from outrider.kernels.cuda.kv_cache import TritonKVCache

        return TritonKVCache(specs, num_blocks, pools, self.device, self.dtype)

    def compile(self, forward: Forward, layers: Sequence[LayerSpec], cache: KVCache) -> CompiledForward:
        from outrider.kernels.cuda.forward import GraphedForward
        from outrider.kernels.cuda.tiling import Tiling

        tiling = Tiling.choose(layers, self.device, self.dtype, self.deterministic)
        return GraphedForward(forward, tiling, self.device, cache.num_slots - 1)

    def capture(self, forward: CompiledForward) -> int:
        from outrider.kernels.cuda.forward import GraphedForward

        assert isinstance(forward, GraphedForward)
        try:
            return forward.capture(self.padded_sizes)
        except RuntimeError as error:  # most likely, too little memory
            raise StartupError(f"the CUDA graphs could not be captured: {first_line(error)}") from error

    def describe(self) -> str:
        return super().describe() + " deterministic" * self.deterministic

    def supports(self, weight_format: WeightFormat, group_size: int) -> bool:
        return self.create_packer().supports(weight_format, group_size)

    def bytes_per_weight(self, weight_format: WeightFormat, group_size: int) -> float:
        return estimate_bytes_per_weight(weight_format, group_size) if weight_format in CODES else self.dtype.itemsize

    def check(self, configs: Iterable[ModelConfig]) -> None:
        """The packer checks the kernels of each quantized format, when it first meets it."""
        for config in configs:
            refuse(find_fault(self, config))
