"""Prints the CPU back ends that this machine can run, but for the one that the engine picks by itself."""

from outrider.kernels.cpu.builds import INSTRUCTION_SETS
from outrider.kernels.cpu.library import load_library

if __name__ == "__main__":
    native = [name for name in INSTRUCTION_SETS if (library := load_library(name)) and library.is_supported]
    print(*[*native, "torch"][1:])
