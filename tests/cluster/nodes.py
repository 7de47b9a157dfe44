"""A Ray cluster of several nodes on loopback, each with its own raylet, and a Prometheus."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from outrider_cluster.launch.local.environment import ray_environment
from outrider_cluster.launch.local.processes import kill_session
from outrider_cluster.launch.local.run_folder import RunFolder
from tests.ports import reserve_port
from tests.services.rig import wait_until
from tests.tools import installed, running
from tests.watchdog import watch

# The variable that keeps Ray on loopback also makes its command refuse a second node. This lifts the refusal alone.
RAY_ON_LOOPBACK = """
from types import SimpleNamespace
from ray.scripts import scripts
scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


class Nodes:
    def __init__(self, run, variables):
        self.run, self.address, self._dashboard_port = run, f"127.0.0.1:{reserve_port()}", reserve_port()
        # The launcher's environment keeps Ray on loopback and away from cloud metadata. Drop its single-node settings.
        inherited = {
            name: value
            for name, value in ray_environment(run).items()
            if not re.search("PROXY_CALLBACK|resource", name)
        }
        self.environment = inherited | {"RAY_AUTH_TOKEN": secrets.token_hex(), "HF_HUB_OFFLINE": "1"} | variables
        self.environment["PATH"] += f"{os.pathsep}{installed('shell') / 'bin'}"  # `ray start` needs bash
        self.sessions = []
        self.metrics_ports = {}  # by the node's session

    def start_head(self, resources):
        ports = [f"--port={self.address.partition(':')[2]}", f"--dashboard-port={self._dashboard_port}"]
        self._start(
            resources,
            "--head",
            *ports,
            f"--ray-client-server-port={reserve_port()}",
            f"--temp-dir={self.run.ray_files}",
        )

    def start_worker(self, resources, metrics_port=None):
        self._start(resources, f"--address={self.address}", metrics_port=metrics_port)

    def serve(self, method, config=None):
        """Serve's REST API, through which KubeRay deploys too."""
        url = f"http://127.0.0.1:{self._dashboard_port}/api/serve/applications/"
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        response = httpx.request(method, url, json=config, headers=headers, timeout=300, trust_env=False)
        assert response.is_success, response.text
        return response.json()["applications"] if method == "GET" else None

    def kill_node_of(self, pid):
        """Returns the node's metrics port, for the node that replaces it."""
        session = os.getsid(pid)
        assert session in self.sessions
        kill_session(session)
        return self.metrics_ports.pop(session)

    def _start(self, resources, *flags, metrics_port=None):
        """Every node declares a GPU, which Ray only counts. Unlike pods, they share an address but no metrics port."""
        metrics_port = metrics_port or reserve_port()
        command = [
            *(sys.executable, "-c", RAY_ON_LOOPBACK),
            "start",
            "--block",
            "--num-cpus=0",
            "--num-gpus=1",
            f"--resources={json.dumps(resources)}",
        ]
        command += ["--object-store-memory=80000000", "--dashboard-agent-listen-port=0", "--include-log-monitor=false"]
        command += ["--min-worker-port=0", "--max-worker-port=0", *flags]
        with tempfile.NamedTemporaryFile(dir=self.run.path, suffix=".log", delete=False) as log:
            variables = self.environment | {"PYTHONUNBUFFERED": "1", "OUTRIDER_METRICS_PORT": str(metrics_port)}
            process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
        self.sessions.append(process.pid)
        self.metrics_ports[process.pid] = metrics_port
        watch(process.pid)
        wait_until(lambda: "Ray runtime started" in Path(log.name).read_text() or process.poll() is not None, 180)
        assert process.poll() is None, Path(log.name).read_text()


@contextmanager
def cluster(variables):
    nodes = Nodes(RunFolder.create(), variables)
    try:
        yield nodes
    finally:
        for session in nodes.sessions:
            kill_session(session)
        shutil.rmtree(nodes.run.path, ignore_errors=True)


@contextmanager
def prometheus(folder, **jobs):
    """Each job maps its ports to their labels. Yields a function from a query to all its values since the start."""
    configs = [
        {
            "job_name": name,
            "scrape_interval": "3s",
            "static_configs": [{"targets": [f"127.0.0.1:{port}"], "labels": labels} for port, labels in ports.items()],
        }
        for name, ports in jobs.items()
    ]
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": configs}))
    address, started = f"127.0.0.1:{reserve_port()}", time.time()
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]

    def values(query, *, only_now=False):
        now = time.time()
        span = {"query": query, "start": now if only_now else started, "end": now, "step": 3}
        answer = http.get("/query_range", params=span).json()
        assert answer["status"] == "success", (query, answer)
        return [float(value) for series in answer["data"]["result"] for _, value in series["values"] if value != "NaN"]

    http = httpx.Client(base_url=f"http://{address}/api/v1", timeout=60, trust_env=False)
    with http, running(folder, "prometheus", *flags):
        yield values
