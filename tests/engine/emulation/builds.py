"""Compiles and loads the emulated builds. They use GCC, or clang with CC=clang, and a warning is an error."""

import os
import platform
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from outrider.kernels import select
from outrider.kernels.cpu.builds import COMMON_FLAGS, INSTRUCTION_SETS
from outrider.kernels.cpu.library import Library, load_library
from scripts import ROOT
from scripts.once import run_once
from tests import tools
from tests.engine import rig
from tests.engine.emulation.guest import GuestLibrary, shared_memory

HERE = Path(__file__).parent
SOURCES = ROOT / "engine/outrider/kernels/cpu/csrc"
OUTPUT = ROOT / "build/emulated"
COMPILER = os.environ.get("CC", "cc")
WARNINGS = ("-Wall", "-Wsign-compare", "-Werror")  # Python's own flags turn these on for the real builds

_CAN_EMULATE = (sys.platform, platform.machine()) == ("linux", "x86_64") and "avx2" in rig.NATIVE
EMULATED = [name for name in INSTRUCTION_SETS if _CAN_EMULATE and name not in rig.NATIVE]


def every_build(suffix="", full=("avx512",)):
    """The parameters for `backend`. The build with BF16 differs from the one without in only a few lines."""
    marks = {name: [pytest.mark.full] * (name in full) for name in EMULATED}
    return [pytest.param(name + suffix, marks=marks.get(name, ())) for name in (*rig.NATIVE, *EMULATED)]


@contextmanager
def emulating(name):
    """Lets the tests and the engine load this build, as if this CPU had its instructions."""
    library = start_neon() if name == "neon" else load_avx512(name)
    with ExitStack() as stack:
        for module in (rig, select):
            stack.enter_context(
                mock.patch.object(module, "load_library", lambda each: library if each == name else load_library(each))
            )
        if isinstance(library, GuestLibrary):
            stack.enter_context(shared_memory().in_use())
        yield


@cache
def load_avx512(name):
    simde = ["-isystem", tools.installed("simde") / "include", "-include", HERE / "avx512.h", "-Wno-psabi"]
    # With its loops unrolled and its functions inlined, it takes ten times as long to compile.
    quickly = ["-Og", "-Dalways_inline=unused"]
    # Clang 14 misaligns the stack if it inlines calls with 64-byte arguments beside an array of variable length.
    quickly += ["-fno-inline", "-Wno-pass-failed"] if "clang" in COMPILER else ["-Wno-maybe-uninitialized"]
    flags = [*INSTRUCTION_SETS["avx2"].flags, *simde, *quickly, *["-DWITH_BF16"] * (name == "avx512")]
    library = Library(name, str(_compile_kernels(name, [COMPILER], flags)))
    library.is_supported = True
    return library


@cache
def start_neon(cpu="neoverse-n1"):
    folder = tools.installed("aarch64")
    sysroot = folder / "aarch64-conda-linux-gnu/sysroot"
    compiler = [folder / "bin/aarch64-conda-linux-gnu-gcc"]
    if "clang" in COMPILER:
        compiler = [COMPILER, "--target=aarch64-conda-linux-gnu", f"--gcc-toolchain={folder}", f"--sysroot={sysroot}"]
        compiler.append(f"--ld-path={folder}/bin/aarch64-conda-linux-gnu-ld")
    guest = _compile("guest", [*compiler, *WARNINGS, HERE / "guest.c", "-pthread", "-ldl"])
    kernels = _compile_kernels("neon", compiler, INSTRUCTION_SETS["neon"].flags)
    library = GuestLibrary("neon", [folder / "bin/qemu-execve-aarch64", "-cpu", cpu, "-L", sysroot, guest, kernels])
    if library.is_supported:
        library.start_threads(3)  # more than one, however many cores there are
    return library


def _compile_kernels(name, compiler, flags):
    sources = sorted(SOURCES.glob("*.c"))
    return _compile(f"{name}.so", [*compiler, *COMMON_FLAGS, *WARNINGS, *flags, "-shared", "-fPIC", *sources, "-lm"])


def _compile(name, command):
    output = OUTPUT / Path(COMPILER).name / name
    files = sorted([*SOURCES.iterdir(), *HERE.glob("*.[ch]")])
    inputs = [command, *(file.read_bytes() for file in files)]
    run_once(lambda: subprocess.run([*command, "-o", output], check=True), inputs, output.with_suffix(".stamp"))
    return output
