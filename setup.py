"""Builds the native CPU kernels. They are optional: without them the engine runs on torch."""

import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCE_FOLDER = Path("engine/outrider/kernels/cpu/csrc")
AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512vnni", "-mfma"]
INSTRUCTION_SETS = {"avx512": [*AVX512, "-mavx512bf16"], "avx512vnni": AVX512, "avx2": ["-mavx2", "-mfma", "-mf16c"]}
# Without contraction, the compiler cannot round one row's sums differently from another's.
COMMON_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]

kernels = [
    Extension(
        f"outrider.kernels.cpu._{name}",
        sources=sorted(map(str, SOURCE_FOLDER.glob("*.c"))),
        depends=sorted(map(str, SOURCE_FOLDER.glob("*.h"))),
        extra_compile_args=COMMON_FLAGS + flags,
        extra_link_args=["-pthread"],
        libraries=["m"],
        optional=True,
    )
    for name, flags in INSTRUCTION_SETS.items()
]
setup(ext_modules=kernels if platform.machine() == "x86_64" else [])
