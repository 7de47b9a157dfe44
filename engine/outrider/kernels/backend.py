"""What a back end provides: kernels, a weight packer, a KV cache, and a way to run a forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from numpy import ndarray
from numpy.typing import NDArray

from outrider.core.batch import Array, ForwardBatch
from outrider.core.page_pool import PoolSize
from outrider.kernels.host.step import HostStepKernels
from outrider.models.config import CacheSpec, DeltaNetSpec, LayerSpec, ModelConfig
from outrider.models.kv_cache import KVCache
from outrider.models.ops import Activations, BatchMetadata, Kernels
from outrider.models.sharding import WHOLE, Shard
from outrider.models.weight_format import WeightFormat
from outrider.models.weights import WeightPacker
from outrider.resources import available_memory, core_names, processor_name
from outrider.step.kernels import StepKernels

# A model's forward pass. It must make the same calls for every batch, because a back end may record and replay them.
Forward: TypeAlias = Callable[[BatchMetadata], Activations]
# Queues the pass, and returns its logits as [logit rows, vocab_size]. They are valid until its next call.
CompiledForward: TypeAlias = Callable[[ForwardBatch], Array]


@dataclass(frozen=True)
class Backend(ABC):
    """A back end on one device. It holds no tensors, so models can share it and ranks can be sent it."""

    device: torch.device
    dtype: torch.dtype  # of the weights and the KV cache
    threads: int

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a token's logits have the same bits in any batch or tree."""
        return False

    @property
    def fallback_reason(self) -> str | None:
        """Why it runs on torch rather than on faster kernels."""
        return None

    @property
    def padded_sizes(self) -> tuple[int, ...]:
        """The numbers of batch tokens that it pads a forward pass to. With none, a pass costs what it holds."""
        return ()

    def upload(self, values: NDArray[Any]) -> Array:
        return values

    def upload_batch(self, batch: ForwardBatch) -> ForwardBatch:
        return ForwardBatch._make(self.upload(each) if isinstance(each, ndarray) else each for each in batch)

    def to_host(self, values: Array) -> NDArray[Any]:
        """Waits for the device."""
        host: NDArray[Any] = values
        return host

    def create_step_kernels(self, num_rows: int, max_length: int, vocab_size: int) -> StepKernels:
        """For so many running requests of up to `max_length` tokens. `vocab_size` is the target's."""
        return HostStepKernels(num_rows, max_length, vocab_size)

    @abstractmethod
    def create_kernels(self, shard: Shard = WHOLE) -> Kernels: ...

    @abstractmethod
    def create_packer(self, pause: Callable[[], None] = lambda: None) -> WeightPacker:
        """A packer for one model's weights. `pause` is called now and then while it packs a large matrix."""

    @abstractmethod
    def create_cache(self, specs: Sequence[CacheSpec], num_blocks: int, pools: PoolSize | None = None) -> KVCache: ...

    @abstractmethod
    def compile(self, forward: Forward, layers: Sequence[LayerSpec], cache: KVCache) -> CompiledForward:
        """`forward` runs these layers on this cache."""

    def capture(self, forward: CompiledForward) -> int:
        """Captures its CUDA graphs, if the back end has any, and returns their bytes. Any thread may call it.

        It raises StartupError if that fails. The pass then still runs, as it did before: by launching each kernel.
        """
        return 0

    @abstractmethod
    def supports(self, weight_format: WeightFormat, group_size: int) -> bool:
        """Whether it has a matrix product for the format. Weights in any other are dequantized as they load."""

    def check(self, configs: Iterable[ModelConfig]) -> None:
        """Raises StartupError if it cannot run one of these models."""
        return

    def cache_bytes_per_token(self, specs: Iterable[CacheSpec]) -> int:
        return self.dtype.itemsize * sum(
            spec.input_width if isinstance(spec, DeltaNetSpec) else 2 * spec.num_kv_heads * spec.head_dim
            for spec in specs
        )

    def bytes_per_weight(self, weight_format: WeightFormat, group_size: int) -> float:
        """Of a format that it supports, with its scales."""
        return self.dtype.itemsize

    def describe(self) -> str:
        """Everything about this machine that the time of a forward pass depends on."""
        hardware = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else processor_name()
        return f"{hardware} {self.name} {self.dtype} {self.threads} {torch.__version__}"

    def processors(self) -> frozenset[str]:
        """Names for its GPU or its cores, which are the same in every process and container."""
        if self.device.type == "cuda":
            return frozenset({str(torch.cuda.get_device_properties(self.device).uuid)})
        return core_names()

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else available_memory()

    def measure_memory(self, work: Callable[[], object]) -> int:
        """Returns the most bytes that a GPU held during the work, beyond what it held before. All are freed again."""
        before = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_allocated(self.device) - before
