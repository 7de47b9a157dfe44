"""The builds of the C kernels, one for each instruction set. setup.py reads this file before anything is installed."""

from typing import NamedTuple


class Build(NamedTuple):
    architecture: str  # as Apple's tools name it
    flags: tuple[str, ...]


_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512vnni", "-mfma")
INSTRUCTION_SETS = {  # fastest first
    "avx512": Build("x86_64", (*_AVX512, "-mavx512bf16")),
    "avx512vnni": Build("x86_64", _AVX512),
    "avx2": Build("x86_64", ("-mavx2", "-mfma", "-mf16c")),
    "neon": Build("arm64", ("-march=armv8.2-a+dotprod",)),
}
# Without contraction, the compiler cannot round one row's sums differently from another's.
COMMON_FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=off", "-fvisibility=hidden", "-pthread")


def name_architecture(machine: str) -> str:
    return "arm64" if machine == "aarch64" else machine
