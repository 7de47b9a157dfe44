"""The programs and data that scripts/programs.py installs."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

import pytest

from scripts import ROOT as ROOT
from scripts.programs import FOLDER, why_missing
from tests.watchdog import watch

_PART_OF = {
    "bwrap": "node-tools",
    "docker-compose": "compose",
    "etcd": "kubernetes",
    "geckodriver": "firefox",
    "helm": "helm",
    "kube-apiserver": "kubernetes",
    "kube-controller-manager": "kubernetes",
    "kube-scheduler": "kubernetes",
    "kubectl": "node-tools",
    "nginx": "nginx",
    "prometheus": "prometheus",
    "ray-operator": "kuberay",
    "redis-server": "redis",
    "weed": "seaweedfs",
}


def leave_out(reason):
    """Skips the test, which CI does not allow."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def installed(part):
    if reason := why_missing(part):
        leave_out(reason)
    return FOLDER / part


def find(name):
    folder = "sbin" if name == "nginx" else "bin"  # its bin/ holds a script, which needs the core utilities
    return str(installed(_PART_OF[name]) / folder / name)


def shell_environment():
    """For a command line that calls curl, flock or the core utilities."""
    return os.environ | {"PATH": str(installed("shell") / "bin")}


def run(name, *arguments, **options):
    return subprocess.run([find(name), *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def output_of(name, *arguments, **options):
    result = run(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def promtool(*arguments, **options):
    if not shutil.which("promtool"):
        leave_out("promtool is not on the PATH, and conda-forge does not have it")
    subprocess.run(["promtool", *arguments], text=True, check=True, **options)


@contextmanager
def running(folder, name, *arguments):
    with (folder / f"{name}.log").open("wb") as log:
        command = [find(name), *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, start_new_session=True)
    watch(process.pid)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # nginx has workers
        process.wait()
