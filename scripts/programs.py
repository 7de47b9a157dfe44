"""Installs the programs and data that the tests use into .services, with no need of root.

python -m scripts.programs [PART...]

A part that cannot be installed does not stop the others. Its tests are skipped with the reason, or fail if CI=true.
"""

import asyncio
import json
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from scripts import ROOT
from scripts.once import run_once

FOLDER = (ROOT / ".services").resolve()  # several checkouts may link to one
JAVA = FOLDER / "java" / "lib" / "jvm" / "bin" / "java"
KAFKA_POM = ROOT / "scripts" / "kafka-pom.xml"


class InstallError(Exception):
    pass


@dataclass(frozen=True)
class Part:
    """A folder of .services. It is made again when its sources change."""

    make: Callable[[Path, list[str]], None]
    sources: list[str]
    only_when_named: bool = False


def install(name: str) -> Path:
    """Returns the part's folder."""
    part, folder, failure = PARTS[name], FOLDER / name, FOLDER / f"{name}.failed"

    def make() -> None:
        print(f"Installing .services/{name}", file=sys.stderr)
        failure.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            part.make(folder, part.sources)
        except Exception as error:  # rattler's errors have no base class of their own
            failure.write_text(message := f"{name} could not be installed: {str(error).strip()}")
            raise InstallError(message) from error

    if not folder.exists():
        _stamp(name).unlink(missing_ok=True)
    # A conda package holds its own path, so a clone that has moved needs a new install.
    run_once(make, [str(folder), part.sources], _stamp(name))
    return folder


def why_missing(name: str) -> str | None:
    if _stamp(name).exists():
        return None
    failure = FOLDER / f"{name}.failed"
    return failure.read_text() if failure.exists() else f"{name} is not installed: run `make programs`"


def has_chromium() -> bool:
    """The tests prefer it to Firefox, but conda-forge does not have it."""
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def _stamp(name: str) -> Path:
    return FOLDER / f"{name}.installed"


def _run(*command: str | Path, cwd: str | None = None, **variables: str) -> str:
    result = subprocess.run(command, env=os.environ | variables, cwd=cwd, capture_output=True, text=True, check=False)
    if result.returncode:
        raise InstallError(f"{Path(command[0]).name} failed: {(result.stdout + result.stderr)[-1000:]}")
    return result.stdout


def _conda_packages(folder: Path, specs: list[str]) -> None:
    import rattler

    async def solve_and_install() -> None:
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, folder, show_progress=False)

    asyncio.run(solve_and_install())


def _kafka_jars(folder: Path, _pom: list[str]) -> None:
    maven = install("java") / "opt" / "maven"
    with tempfile.TemporaryDirectory() as scratch:
        _write_trust_store(store := Path(scratch, "trusted.p12"))
        _run(
            *(JAVA, "-XX:TieredStopAtLevel=1", f"-Djavax.net.ssl.trustStore={store}"),
            # These are the arguments of the `mvn` script, which itself needs a dozen shell tools.
            *("-classpath", maven / "boot" / "*", f"-Dmaven.home={maven}"),
            *(f"-Dclassworlds.conf={maven}/bin/m2.conf", f"-Dmaven.multiModuleProjectDirectory={scratch}"),
            *("org.codehaus.plexus.classworlds.launcher.Launcher", "--quiet", "--batch-mode", "--file", KAFKA_POM),
            *("dependency:copy-dependencies", f"-DoutputDirectory={folder}", f"-Dmaven.repo.local={scratch}/jars"),
        )


def _write_trust_store(path: Path) -> None:
    """This Java does not read the machine's certificates, which a proxy or a mirror may depend on."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

    context = ssl.create_default_context(cafile=FOLDER / "java" / "ssl" / "cacert.pem")
    context.load_default_certs()
    warnings.filterwarnings("ignore", "Parsed a serial number")
    trusted = []
    for index, content in enumerate(context.get_ca_certs(binary_form=True)):
        with suppress(ValueError):  # a few old roots break the rules for serial numbers
            trusted.append(pkcs12.PKCS12Certificate(x509.load_der_x509_certificate(content), str(index).encode()))
    path.write_bytes(pkcs12.serialize_java_truststore(trusted, NoEncryption()))


def _go_module_files(folder: Path, sources: list[str]) -> None:
    go = install("go") / "bin" / "go"
    with tempfile.TemporaryDirectory() as scratch:
        for module, file in map(str.split, sources):
            answer = _run(go, "mod", "download", "-modcacherw", "-json", module, cwd=scratch, GOPATH=scratch)
            shutil.copyfile(source := Path(json.loads(answer)["Dir"], file), folder / source.name)


def _go_program(folder: Path, sources: list[str]) -> None:
    """Builds the module that is the first source, without optimising it, and copies the files that the rest name."""
    go = install("go") / "bin" / "go"
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-modcacherw", "-gcflags=all=-N -l", "-ldflags=-s -w"]
        _run(go, "install", *flags, sources[0], cwd=scratch, GOPATH=scratch, GOCACHE=scratch, GOBIN=str(folder / "bin"))
    _go_module_files(folder, [f"{sources[0]} {file}" for file in sources[1:]])


def _wheel_contents(folder: Path, requirements: list[str]) -> None:
    _run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *requirements)


def _python_environment(folder: Path, requirements: list[str]) -> None:
    _run(sys.executable, "-m", "venv", folder)
    _run(folder / "bin" / "python", "-m", "pip", "install", *requirements)


def _npm_packages(folder: Path, packages: list[str]) -> None:
    programs = install("node") / "bin"
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    _run(programs / "npm", "install", "--ignore-scripts", "--prefix", folder, *packages, PATH=path)


_KUBERAY = "github.com/ray-project/kuberay/ray-operator@v1.7.0"
_MONITORING = "github.com/prometheus-operator/prometheus-operator@v0.85.0 example/prometheus-operator-crd"

PARTS = {
    "kafka": Part(_kafka_jars, [KAFKA_POM.read_text()]),
    "crds": Part(
        _go_module_files,
        [
            f"{_KUBERAY} config/crd/bases/ray.io_rayservices.yaml",
            f"{_MONITORING}/monitoring.coreos.com_podmonitors.yaml",
            f"{_MONITORING}/monitoring.coreos.com_prometheusrules.yaml",
        ],
    ),
    "java": Part(_conda_packages, ["openjdk 25.*", "maven 3.9.*"]),
    "go": Part(_conda_packages, ["go-nocgo"]),
    "redis": Part(_conda_packages, ["redis-server 8.*"]),
    "helm": Part(_conda_packages, ["kubernetes-helm 4.*"]),
    "kubernetes": Part(_conda_packages, ["kubernetes-server 1.34.*", "etcd"]),
    "compose": Part(_conda_packages, ["docker-compose >=2"]),
    "prometheus": Part(_conda_packages, ["prometheus"]),
    "nginx": Part(_conda_packages, ["nginx"]),
    "seaweedfs": Part(_conda_packages, ["seaweedfs ==4.09"]),  # 4.18 holds back writes for 15 s after it starts
    # For Ray's nodes, the command that the server prints, and the chart's probes.
    "shell": Part(_conda_packages, ["bash", "curl", "coreutils", *["util-linux"] * (sys.platform == "linux")]),
    # The package leaves the desktop's libraries to the system, and loads them even with no display.
    "firefox": Part(
        _conda_packages, ["firefox", "geckodriver", "gtk3", "alsa-lib", "dbus"], only_when_named=has_chromium()
    ),
    # For the builds of the kernels that this CPU cannot run.
    "simde": Part(_conda_packages, ["simde 0.8.*"]),
    "aarch64": Part(
        _conda_packages, ["gcc_impl_linux-aarch64 14.*", "sysroot_linux-aarch64 2.28.*", "qemu-execve-aarch64"]
    ),
    "data": Part(_wheel_contents, ["trl==1.20.0", "mistral-common==1.13.1"]),
    # For `make test-cluster`.
    "kuberay": Part(
        _go_program,
        [
            _KUBERAY,
            "config/rbac/role.yaml",
            *(f"config/crd/bases/ray.io_ray{kind}s.yaml" for kind in ("cluster", "job")),
        ],
        only_when_named=True,
    ),
    "node-tools": Part(_conda_packages, ["bubblewrap", "kubernetes-client 1.34.*"], only_when_named=True),
    # For `make test-clients`. They have no versions, since users run the latest.
    "litellm": Part(_python_environment, ["litellm"], only_when_named=True),
    "node": Part(_conda_packages, ["nodejs 24.*"], only_when_named=True),
    "npm-clients": Part(
        _npm_packages,
        ["ai", "@ai-sdk/openai", "@ai-sdk/anthropic", "zod", "@openai/codex", "@anthropic-ai/claude-code"],
        only_when_named=True,
    ),
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(PARTS):
        sys.exit(f"error: no part is named {min(unknown)}; there are {', '.join(PARTS)}")
    names = names or [name for name, part in PARTS.items() if not part.only_when_named]
    with ThreadPoolExecutor(4) as pool:
        for outcome in [pool.submit(install, name) for name in names]:
            if error := outcome.exception():
                print(f"warning: {error}", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
    os._exit(0)  # one of rattler's threads may still be in Python, and would abort an orderly exit
