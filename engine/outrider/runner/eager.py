"""Back ends that call a model's code for every pass, with no CUDA graph and no recording of the C kernels' calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.config import EngineConfig
from outrider.kernels.backend import Backend, CompiledForward, Forward
from outrider.kernels.cpu.backend import NativeBackend
from outrider.kernels.cpu.eager import EagerNativeForward, EagerNativeKernels
from outrider.kernels.cuda.backend import TritonBackend
from outrider.models.config import LayerSpec
from outrider.models.kv_cache import KVCache
from outrider.models.sharding import WHOLE, Shard


@dataclass(frozen=True)
class EagerBackend(TritonBackend):
    @property
    def padded_sizes(self) -> tuple[int, ...]:
        return ()

    def capture(self, forward: CompiledForward) -> int:
        return 0

    def describe(self) -> str:
        return super().describe() + " eager"


@dataclass(frozen=True)
class EagerNativeBackend(NativeBackend):
    def create_kernels(self, shard: Shard = WHOLE) -> EagerNativeKernels:
        return EagerNativeKernels(self.library)

    def compile(self, forward: Forward, layers: Sequence[LayerSpec], cache: KVCache) -> CompiledForward:
        return EagerNativeForward(forward, self.library, self.threads)


def make_eager(backend: Backend) -> Backend:
    """For a model that computes in torch between the kernels. Its caches and packed weights stay the back end's."""
    if isinstance(backend, NativeBackend):
        return EagerNativeBackend(**vars(backend))
    return EagerBackend(**vars(backend)) if isinstance(backend, TritonBackend) else backend


def drop_graphs_if_eager(backend: Backend, config: EngineConfig) -> Backend:
    """Only the Triton back end has any."""
    return make_eager(backend) if config.enforce_eager and isinstance(backend, TritonBackend) else backend
