"""The programs and data that scripts/programs.py installs."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from scripts import ROOT as ROOT
from scripts.programs import FOLDER, why_missing

_PART_OF = {
    "curl": "shell",
    "docker-compose": "compose",
    "etcd": "kubernetes",
    "firefox": "firefox",
    "flock": "shell",
    "helm": "helm",
    "kube-apiserver": "kubernetes",
    "prometheus": "prometheus",
    "promtool": "prometheus",
}


def installed(part):
    """The part's folder. Without it the test is left out, which CI does not allow."""
    if reason := why_missing(part):
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason, allow_module_level=True)
    return FOLDER / part


def find(name):
    return str(installed(_PART_OF[name]) / "bin" / name)


def shell_environment():
    """For a command line that calls curl, flock or the core utilities."""
    return os.environ | {"PATH": str(installed("shell") / "bin")}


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
