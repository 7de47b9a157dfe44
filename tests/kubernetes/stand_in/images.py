"""Stands in for images with this machine's programs. The Dockerfile is read for its variables, and never built."""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.tools import ROOT, installed

REPOSITORY, RELEASE = "outrider", "7a5ff5d"
_PACKAGES = ("engine", "online_learning", "services", "cluster")
_SYSTEM_PATH = "/usr/bin:/bin"


@dataclass(frozen=True)
class Image:
    environment: dict[str, str]
    folders: list[Path]  # of this machine, which a container sees at the same paths
    home: str


@cache
def release_source():
    """Its kernels are not built, so it runs on torch."""
    folder = ROOT / "build" / RELEASE
    with subprocess.Popen(["git", "archive", RELEASE], cwd=ROOT, stdout=subprocess.PIPE) as git:
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], cwd=folder, stdin=git.stdout, check=True)
    return folder


def find_image(name):
    """The tag RELEASE has that commit's code, and any other tag this checkout's. Both use the tests' libraries."""
    if name.startswith("redis:"):
        return Image({"PATH": f"{installed('redis')}/bin:{_SYSTEM_PATH}"}, [installed("redis")], "/data")
    assert name.startswith(f"{REPOSITORY}:"), f"the stand-in has no image {name}"
    source = release_source() if name.endswith(RELEASE) else ROOT
    lines = re.findall(r"^ENV (.*)", (source / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)
    environment = dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))
    prefix = Path(sys.prefix).resolve()
    environment["PATH"] = f"{prefix}/bin:{_SYSTEM_PATH}"
    environment["PYTHONPATH"] = ":".join(str(source / package) for package in _PACKAGES)
    return Image(environment, [prefix, Path(sys.base_prefix), source], "/home/outrider")
