"""Builds the native CPU kernels. They are optional: without them the engine runs on torch.

They are plain shared libraries for ctypes. They have no PyInit function, and cannot be imported.
"""

import copy
import os
import platform
import re
import runpy
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDER = Path("engine/outrider/kernels/cpu")
BUILDS = runpy.run_path(str(FOLDER / "builds.py"))
IS_MACOS = sys.platform == "darwin"


class BuildInParallel(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or len(self.extensions)

    def build_extension(self, extension: Extension) -> None:
        """The builds have the same sources, so each needs its own folder for the objects."""
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(command, extension)


def find_architectures() -> list[str]:
    """A universal2 Python, or ARCHFLAGS, asks for a wheel that runs on both kinds of Mac."""
    flags = os.environ.get("ARCHFLAGS") or sysconfig.get_config_var("CFLAGS") if IS_MACOS else ""
    return re.findall(r"-arch\s+(\S+)", flags) or [BUILDS["name_architecture"](platform.machine())]


def describe(name: str, architecture: str, flags: tuple[str, ...]) -> Extension:
    target = ["-arch", architecture] if IS_MACOS else []  # setuptools then drops Python's own -arch flags
    return Extension(
        f"outrider.kernels.cpu._{name}",
        sources=sorted(map(str, FOLDER.glob("csrc/*.c"))),
        depends=sorted(map(str, [*FOLDER.glob("csrc/*.h"), FOLDER / "builds.py"])),
        # Python's own flags ask for debug information, which is slow to make for unrolled loops.
        extra_compile_args=[*BUILDS["COMMON_FLAGS"], "-g0", *flags, *target],
        extra_link_args=["-pthread", *target],
        libraries=["m"],
        optional=True,
    )


wanted = {
    name: build for name, build in BUILDS["INSTRUCTION_SETS"].items() if build.architecture in find_architectures()
}
setup(ext_modules=[describe(name, *build) for name, build in wanted.items()], cmdclass={"build_ext": BuildInParallel})
