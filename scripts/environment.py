"""Sets up .venv. It needs only the standard library.

python -m scripts.environment scripts        only what the other scripts import
python -m scripts.environment project [uv]   Outrider too, and what its tests and checks import

uv is several times faster than pip, but does not read pip's settings, such as a mirror's address.
"""

import subprocess
import sys
from pathlib import Path

from scripts import ROOT
from scripts.once import run_once

VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
REQUIREMENTS = ROOT / "scripts" / "requirements.txt"


def _run(*command: str | Path) -> None:
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
        sys.exit(f"error: this failed: {' '.join(map(str, command))}")


def _install_for_scripts() -> None:
    if not (VENV / "bin" / "pip").exists():
        _run(sys.executable, "-m", "venv", VENV)
    _run(PYTHON, "-m", "pip", "install", "--quiet", "--requirement", REQUIREMENTS)


def _install_project(with_uv: bool) -> None:
    if with_uv:
        _run(PYTHON, "-m", "pip", "install", "--quiet", "uv")
        _run(PYTHON, "-m", "uv", "pip", "install", "--system-certs", "--python", PYTHON, "--editable", ".[dev]")
    else:
        _run(PYTHON, "-m", "pip", "install", "--editable", ".[dev]")


def main(what: str, installer: str = "pip") -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: Outrider needs Python 3.11 or newer: set PYTHON=python3.11")
    if what not in ("scripts", "project") or installer not in ("pip", "uv"):
        sys.exit(__doc__)
    run_once(_install_for_scripts, REQUIREMENTS.read_bytes(), VENV / ".scripts")
    if what == "project":
        kernels = ROOT / "engine/outrider/kernels/cpu"
        files = [ROOT / "pyproject.toml", ROOT / "setup.py", kernels / "builds.py", *sorted(kernels.glob("csrc/*"))]
        inputs = [file.read_bytes() for file in files]
        run_once(lambda: _install_project(installer == "uv"), inputs, VENV / ".installed")


if __name__ == "__main__":
    main(*sys.argv[1:])
