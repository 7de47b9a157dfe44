"""The programs that scripts/tools.sh installs."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".services" / "tools"


def find(name):
    path = shutil.which(name, path=os.pathsep.join([f"{TOOLS}/conda/bin", f"{TOOLS}/usr/bin", os.environ["PATH"]]))
    assert path, f"{name} is missing: run scripts/tools.sh"
    return path


def run(name, *arguments, **options):
    return subprocess.run([find(name), *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def output_of(name, *arguments, **options):
    result = run(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def running(folder, name, *arguments):
    with (folder / f"{name}.log").open("wb") as log:
        process = subprocess.Popen([find(name), *map(str, arguments)], stdout=log, stderr=log, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
