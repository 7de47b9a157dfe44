"""Stands in for a container: its own command, variables, mounts and probes, in namespaces that bubblewrap makes."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tests.kubernetes.stand_in.images import find_image
from tests.kubernetes.stand_in.pod_spec import expand
from tests.tools import find

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl")
_NOT_IN_THE_IMAGE = ("/usr/bin/wget", "/usr/bin/curl")
_UNVERIFIED = httpx.create_ssl_context(verify=False)  # as a kubelet's probes are


class Container:
    def __init__(self, spec, pod, environment):
        self.spec, self._pod = spec, pod
        self._image = image = find_image(spec["image"])
        self._own_environment = environment
        self._environment = image.environment | {"HOME": image.home, "HOSTNAME": pod.name} | environment
        self._root, self.log = pod.folder / spec["name"], pod.folder / f"{spec['name']}.log"
        for folder in ("tmp", "etc", image.home[1:]):
            (self._root / folder).mkdir(parents=True, exist_ok=True)
        (self._root / "etc" / "passwd").write_text(f"user:x:{pod.user}:{pod.user}::{image.home}:/bin/sh\n")
        # As in the Dockerfile. Without it, Ray's head looks for cloud metadata.
        (self._root / image.home[1:] / "ray_bootstrap_config.yaml").write_text("{}")

    def start(self):
        command = [expand(part, self._own_environment) for part in self.spec["command"] + self.spec.get("args", [])]
        reading, writing = os.pipe()
        with self.log.open("ab") as log, open(reading) as information:  # noqa: PTH123
            self.process = self._run(command, ["--info-fd", str(writing)], stdout=log, stderr=log, pass_fds=[writing])
            os.close(writing)
            self._pid = json.load(information)["child-pid"]

    def signal(self, number):
        """The command is the first process of its namespace, so it ignores a SIGTERM that it does not handle."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def stop(self, grace_seconds):
        deadline = time.monotonic() + grace_seconds
        if (hook := self.spec.get("lifecycle", {}).get("preStop")) and self.process.poll() is None:
            self.passes(hook, grace_seconds)
        self.signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(deadline - time.monotonic(), 2))
        self.signal(signal.SIGKILL)
        self.process.wait()

    def passes(self, action, timeout):
        """Runs a probe or a hook."""
        with suppress(OSError, httpx.TransportError, subprocess.TimeoutExpired):
            match action:
                case {"exec": {"command": command}}:
                    with self._run(command, [], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                        try:
                            return process.wait(timeout) == 0
                        finally:
                            process.kill()
                case {"httpGet": {"scheme": scheme, "port": port, "path": path}}:
                    url = f"{scheme.lower()}://{self._pod.address}:{self._port(port)}/{path.lstrip('/')}"
                    return httpx.get(url, timeout=timeout, verify=_UNVERIFIED, trust_env=False).status_code < 400
                case {"tcpSocket": {"port": port}}:
                    socket.create_connection((self._pod.address, self._port(port)), timeout).close()
                case {"sleep": {"seconds": seconds}}:
                    self.process.wait(seconds)
                case _:
                    raise NotImplementedError(action)
            return True
        return False

    def _port(self, port):
        return {entry.get("name"): entry["containerPort"] for entry in self.spec.get("ports", [])}.get(port, port)

    def _run(self, command, flags, **options):
        """Each command has its own process ids, so a probe shares only files and the network with the container."""
        user = str(self._pod.user)
        flags = [*flags, "--unshare-user", "--uid", user, "--gid", user, "--cap-drop", "ALL", "--die-with-parent"]
        flags += ["--unshare-pid", "--as-pid-1", "--bind", self._root, "/", "--proc", "/proc", "--dev", "/dev"]
        for path in _SYSTEM:
            flags += ["--ro-bind-try", path, path]
        for path in filter(os.path.exists, _NOT_IN_THE_IMAGE):
            flags += ["--ro-bind", os.devnull, path]
        for path in self._image.folders:
            flags += ["--bind", path, path]  # writable for Python's compiled modules
        flags += ["--ro-bind", self._pod.hosts_file, "/etc/hosts", "--chdir", self._image.home]
        for mount in sorted(self.spec.get("volumeMounts", []), key=lambda mount: mount["mountPath"]):
            source = Path(self._pod.volumes[mount["name"]], mount.get("subPath", ""))
            flags += ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
        flags += ["--clearenv", *(part for pair in self._environment.items() for part in ("--setenv", *pair))]
        return subprocess.Popen(
            [*self._pod.enter, find("bwrap"), *flags, "--", *command], stdin=subprocess.DEVNULL, **options
        )
