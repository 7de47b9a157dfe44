"""Chooses the device, the dtype and the kernels."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from outrider.errors import StartupError
from outrider.kernels.cpu.kernels import NativeKernels
from outrider.kernels.cpu.library import INSTRUCTION_SETS, MAX_HEAD_DIM, Library, load_library
from outrider.kernels.cpu.packing import INT8_BYTES_PER_WEIGHT, padded
from outrider.kernels.cuda.self_check import find_fault
from outrider.kernels.reference import TorchKernels
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import ModelConfig
from outrider.models.ops import Kernels
from outrider.models.sharding import WHOLE, Shard
from outrider.resources import available_memory, core_names, processor_name

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # NVIDIA's, by CUDA's major version


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    threads: int
    library: Library | None = None
    fallback_reason: str | None = None  # why it runs on torch
    uses_triton: bool = False

    @property
    def name(self) -> str:
        return self.library.name if self.library else "triton" if self.uses_triton else "torch"

    def describe(self) -> str:
        """All about this machine that the time of a pass depends on."""
        hardware = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else processor_name()
        return f"{hardware} {self.name} {self.dtype} {self.threads} {torch.__version__}"

    def processors(self) -> frozenset[str]:
        """Names for what it computes on, which are the same in every process and container."""
        if self.device.type == "cuda":
            return frozenset({str(torch.cuda.get_device_properties(self.device).uuid)})
        return core_names()

    def checked(self, configs: Iterable[ModelConfig]) -> "Backend":
        """Refuses Triton kernels that get any of these models wrong. On torch a GPU is tens of times slower."""
        for config in configs if self.uses_triton else ():
            if fault := find_fault(config, self.device, self.dtype):
                raise StartupError(
                    f"the Triton kernels failed their check: {fault}; OUTRIDER_KERNELS=torch runs without them, slowly"
                )
        return self

    def create_kernels(self, config: ModelConfig, *, may_approximate: bool = False, shard: Shard = WHOLE) -> Kernels:
        if self.uses_triton:
            from outrider.kernels.cuda.kernels import TritonKernels

            return TritonKernels(config, self.device, self.dtype, shard)
        if self.library is None:
            return TorchKernels(config, self.device, self.dtype, shard)
        if config.head_dim > MAX_HEAD_DIM:
            raise StartupError(f"head_dim {config.head_dim} is unsupported: the kernels take at most {MAX_HEAD_DIM}")
        return NativeKernels(config, self.library, self.threads, int8_weights=may_approximate)

    def cache_bytes_per_token(self, config: ModelConfig) -> int:
        head_dim = padded(config.head_dim) if self.library else config.head_dim
        return 2 * config.num_layers * config.num_kv_heads * head_dim * self.dtype.itemsize

    def weight_bytes(self, checkpoint: Checkpoint, *, may_approximate: bool) -> int:
        embedding = checkpoint.config.vocab_size * checkpoint.config.hidden_size
        matrices = checkpoint.num_parameters - (0 if checkpoint.shares_embedding else embedding)  # a tied one is copied
        size = INT8_BYTES_PER_WEIGHT if may_approximate and self.library else self.dtype.itemsize
        return int(matrices * size + embedding * self.dtype.itemsize) // checkpoint.shard.size

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else available_memory()

    def measure_memory(self, work: Callable[[], object]) -> int:
        """The most that a GPU held during the work, beyond what it held before. It is all given back."""
        before = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_allocated(self.device) - before


def choose_backend(device: str, dtype: str, checkpoint_dtype: torch.dtype, threads: int, num_ranks: int = 1) -> Backend:
    if device not in ("auto", "cpu", "cuda"):
        raise StartupError(f"device must be auto, cpu or cuda, not {device!r}")
    if dtype != "auto" and dtype not in DTYPES:
        raise StartupError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    forced = os.environ.get("OUTRIDER_KERNELS") or "auto"
    if forced not in ("auto", "torch", "triton", *INSTRUCTION_SETS):
        raise StartupError(
            f"OUTRIDER_KERNELS must be auto, {', '.join(INSTRUCTION_SETS)}, triton or torch, not {forced!r}"
        )
    if device != "cpu" and torch.cuda.is_available():
        gpu = torch.device("cuda")
        lacks_bf16 = checkpoint_dtype == torch.bfloat16 and not is_fast_at_bf16(gpu)
        wanted = DTYPES.get(dtype, torch.float16 if lacks_bf16 else checkpoint_dtype)
        if forced == "torch":
            return Backend(gpu, wanted, threads, fallback_reason="OUTRIDER_KERNELS is torch")
        return Backend(gpu, wanted, threads, uses_triton=True)
    if device == "cuda":
        raise StartupError(f"a GPU was asked for, but torch finds no CUDA GPU: {_describe_driver()}")

    cpu = torch.device("cpu")
    torch.set_num_threads(threads)  # the native kernels have their own, but torch packs their weights
    if forced == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise StartupError("OUTRIDER_KERNELS asks for the triton kernels, which on a CPU need TRITON_INTERPRET=1")
        return Backend(cpu, DTYPES.get(dtype, torch.float32), threads, uses_triton=True)
    # CPUs are slow at float16, and bfloat16 takes the same memory.
    wanted = DTYPES.get(dtype, torch.float32 if checkpoint_dtype == torch.float32 else torch.bfloat16)
    library, reason = _choose_library(forced) if num_ranks == 1 else (None, "they do not run across ranks")
    if library and wanted == torch.bfloat16:
        return Backend(cpu, wanted, threads, library)
    if dtype == "auto" and not is_fast_at_bf16(cpu):
        wanted = torch.float32
    return Backend(cpu, wanted, threads, fallback_reason=reason or "they need dtype bfloat16")


def _describe_driver() -> str:
    if (cuda := torch.version.cuda) is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build and its NVIDIA driver"
    oldest = _OLDEST_DRIVERS.get(cuda.split(".")[0])
    driver = f"NVIDIA driver {oldest} or newer" if oldest else "an NVIDIA driver for that version"
    return f"it was built for CUDA {cuda}, and needs {driver}, with libcuda on the library path"


def _choose_library(forced: str) -> tuple[Library | None, str | None]:
    """The fastest build that this CPU runs, or the reason why there is none."""
    if forced == "torch":
        return None, "OUTRIDER_KERNELS is torch"
    built = [library for name in INSTRUCTION_SETS if forced in ("auto", name) and (library := load_library(name))]
    for library in built:
        if library.is_supported:
            return library, None
    reason = (
        "this CPU lacks their instructions"
        if built
        else "they were not built; on x86-64, add a C compiler and install again"
    )
    if forced != "auto":
        raise StartupError(f"OUTRIDER_KERNELS asks for the {forced} kernels, but {reason}")
    return None, reason


def is_fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if (features := torch.cpu.get_capabilities())["architecture"] == "x86_64":
        return bool(features["avx512_bf16"])  # oneDNN also claims any AVX-512, at a quarter of float32's speed
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())  # type: ignore[no-untyped-call]
