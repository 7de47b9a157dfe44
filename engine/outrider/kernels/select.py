"""Chooses the device, the dtype and the back end."""

import logging
import os

import torch

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.kernels.backend import Backend
from outrider.kernels.cpu.backend import NativeBackend
from outrider.kernels.cpu.builds import INSTRUCTION_SETS
from outrider.kernels.cpu.library import Library, load_library
from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.reference.backend import TorchBackend
from outrider.models.support import overflows_float16
from outrider.resources import available_cores

logger = logging.getLogger(__name__)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # NVIDIA's, by CUDA's major version


def choose_backend(
    config: EngineConfig, checkpoint_dtype: torch.dtype, num_ranks: int = 1, model_type: str = ""
) -> Backend:
    """`dtype="auto"` follows the target's `checkpoint_dtype` and type. On a CPU, this also sets torch's threads."""
    backend = _choose_backend(config, checkpoint_dtype, num_ranks, overflows := overflows_float16(model_type))
    if overflows and backend.dtype == torch.float16:
        logger.warning("a %s model may overflow in float16, and then writes nonsense; use dtype auto", model_type)
    if config.deterministic and not backend.is_batch_invariant:
        raise StartupError(
            f"deterministic needs the Triton or the native CPU kernels, but torch runs here: {backend.fallback_reason}"
        )
    return backend


def _choose_backend(config: EngineConfig, checkpoint_dtype: torch.dtype, num_ranks: int, overflows: bool) -> Backend:
    device, dtype, threads = config.device, config.dtype, config.threads or max(1, available_cores() // num_ranks)
    forced = os.environ.get("OUTRIDER_KERNELS") or "auto"
    if forced not in ("auto", "torch", "triton", *INSTRUCTION_SETS):
        raise StartupError(
            f"OUTRIDER_KERNELS must be auto, {', '.join(INSTRUCTION_SETS)}, triton or torch, not {forced!r}"
        )
    if device != "cpu" and torch.cuda.is_available():
        gpu = torch.device("cuda")
        wanted = DTYPES.get(dtype) or _choose_gpu_dtype(checkpoint_dtype, is_fast_at_bf16(gpu), overflows)
        if forced == "torch":
            return TorchBackend(gpu, wanted, threads, "OUTRIDER_KERNELS is torch")
        return TritonBackend(gpu, wanted, threads, config.deterministic)
    if device == "cuda":
        raise StartupError(f"a GPU was asked for, but torch finds no CUDA GPU: {_describe_driver()}")

    cpu = torch.device("cpu")
    torch.set_num_threads(threads)  # the native kernels have their own, but torch packs their weights
    if forced == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise StartupError("OUTRIDER_KERNELS asks for the triton kernels, which on a CPU need TRITON_INTERPRET=1")
        return TritonBackend(cpu, DTYPES.get(dtype, torch.float32), threads, config.deterministic)
    # CPUs are slow at float16, and bfloat16 takes the same memory.
    wanted = DTYPES.get(dtype, torch.float32 if checkpoint_dtype == torch.float32 else torch.bfloat16)
    library, reason = _choose_library(forced) if num_ranks == 1 else (None, "they do not run across ranks")
    if library and wanted == torch.bfloat16:
        return NativeBackend(cpu, wanted, threads, library)
    if dtype == "auto" and not is_fast_at_bf16(cpu):
        wanted = torch.float32
    return TorchBackend(cpu, wanted, threads, reason or "they need dtype bfloat16")


def _choose_gpu_dtype(stored: torch.dtype, has_bf16: bool, overflows: bool) -> torch.dtype:
    if stored == torch.float32:
        return stored
    if overflows:
        return torch.bfloat16 if has_bf16 else torch.float32
    return stored if has_bf16 else torch.float16


def _describe_driver() -> str:
    if (cuda := torch.version.cuda) is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build and its NVIDIA driver"
    oldest = _OLDEST_DRIVERS.get(cuda.split(".")[0])
    driver = f"NVIDIA driver {oldest} or newer" if oldest else "an NVIDIA driver for that version"
    return f"it was built for CUDA {cuda}, and needs {driver}, with libcuda on the library path"


def _choose_library(forced: str) -> tuple[Library | None, str | None]:
    """Returns the fastest build that this CPU runs, or the reason why there is none."""
    if forced == "torch":
        return None, "OUTRIDER_KERNELS is torch"
    built = [library for name in INSTRUCTION_SETS if forced in ("auto", name) and (library := load_library(name))]
    for library in built:
        if library.is_supported:
            return library, None
    reason = (
        "this CPU lacks their instructions"
        if built
        else "they were not built; on x86-64 or 64-bit Arm, add a C compiler and install again"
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
