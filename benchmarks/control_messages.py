"""Counts an idle server's control messages: `python benchmarks/control_messages.py [REPLICAS ...] [--checkout FOLDER]`.

Each size is one `outrider serve` with a tiny random model and a Redis of its own. A quarter of its replicas are drafts,
half are targets, and the rest gateways. There is also a trainer. Run it from the repository's root.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import httpx

ROOT = Path(__file__).absolute().parent.parent
PACKAGES = ("engine", "online_learning", "services", "cluster")
KINDS = {"calls": "Ray calls", "heartbeats": "Heartbeats", "probes": "Probes", "redis": "Redis", "serve": "Serve's own"}
ADMIN_KEY = "a-key-for-counting"
NUM_JOBS = 50  # as many as a registry keeps
SETTLE_S = 10


def split_roles(num_replicas: int) -> dict[str, int]:
    targets, drafts = num_replicas // 2, num_replicas // 4
    return {"gateway": num_replicas - targets - drafts, "target": targets, "draft": drafts}


def serve_with_counter() -> None:
    from outrider_cluster.cli import main
    from outrider_cluster.launch.local import launcher
    from outrider_cluster.launch.local.environment import ray_environment

    def environment(*arguments: Any) -> dict[str, str]:
        return ray_environment(*arguments) | {"RAY_preload_python_modules": "control_counter"}

    with mock.patch.object(launcher, "ray_environment", environment):
        main()


@contextmanager
def serving(checkout: Path, folder: Path, model: Path, redis_url: str, roles: dict[str, int]) -> Iterator[httpx.Client]:
    search_path = [*(checkout / package for package in PACKAGES), ROOT / "benchmarks"]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, search_path)), "CONTROL_LOG": str(folder / "messages")}
    variables |= {"OUTRIDER_ADMIN_KEY": ADMIN_KEY, "OUTRIDER_REDIS": redis_url}
    options = {"target": model, "draft": model, "port": 0, "state-dir": folder / "state", "threads": 1}
    options |= {"kv-cache-gb": 0.05} | ({"placement": "split", "draft-kv-cache-gb": 0.05} if roles["draft"] else {})
    options |= {f"{role}-replicas": count for role, count in roles.items() if count}
    command = [sys.executable, __file__, "serve", *(f"--{name}={value}" for name, value in options.items())]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = next(filter(None, (re.search(r"is ready at (\S+)/v1", line) for line in server.stdout)), None)
            if not found:
                sys.exit("the server did not start")
            headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
            with httpx.Client(base_url=f"{found[1]}/admin", headers=headers, timeout=60, trust_env=False) as admin:
                yield admin
        finally:
            server.terminate()
            server.communicate()


def prepare(admin: httpx.Client, roles: dict[str, int]) -> None:
    """Waits for every replica, and gives the registry a history of jobs."""
    deadline = time.monotonic() + 600
    while Counter(entry["role"] for entry in admin.get("/status").json()["replicas"]) != Counter(roles, trainer=1):
        if time.monotonic() > deadline:
            sys.exit("some replicas did not start")
        time.sleep(2)
    for _ in range(NUM_JOBS):
        job = admin.post("/jobs", json={}).raise_for_status().json()
        admin.post(f"/jobs/{job['id']}/cancel")  # the trainer may have rejected it already
    time.sleep(SETTLE_S)


def count(log: Path, redis: Any, seconds: float) -> tuple[Counter[str], Counter[str]]:
    """Returns the messages and the bytes of each kind, per second. A call and its answer are two messages."""
    messages, sizes = Counter[str](), Counter[str]()
    redis.config_resetstat()
    start, began = log.stat().st_size, time.monotonic()
    time.sleep(seconds)
    stats, lines, seconds = redis.info("stats"), log.read_bytes()[start:].splitlines(), time.monotonic() - began
    for kind, number, size in (line.decode().split() for line in lines):
        messages[kind] += int(number) / seconds
        sizes[kind] += int(size) / seconds
    messages["redis"] = 2 * stats["total_writes_processed"] / seconds  # one write for each answer
    sizes["redis"] = (stats["total_net_input_bytes"] + stats["total_net_output_bytes"]) / seconds
    return messages, sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replicas", nargs="*", type=int, default=[2, 4, 8])
    parser.add_argument("--checkout", type=Path, default=ROOT, help="whose server to run")
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    if min(arguments.replicas) < 2:
        parser.error("a server needs at least 2 replicas")

    sys.path.insert(0, str(ROOT))
    from outrider_services.tools.terminal import print_table
    from tests import tiny
    from tests.redis_rig import OwnRedis

    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        model = tiny.write_checkpoint(Path(temporary) / "model")
        for num_replicas in arguments.replicas:
            folder, roles = Path(tempfile.mkdtemp(dir=temporary)), split_roles(num_replicas)
            redis = OwnRedis(folder / "redis")
            try:
                redis.start()
                with serving(arguments.checkout.resolve(), folder, model, redis.url, roles) as admin:
                    prepare(admin, roles)
                    messages, sizes = count(folder / "messages", redis.client, arguments.seconds)
            finally:
                redis.stop()
            cells = [f"{messages[kind]:.1f}" + f" ({sizes[kind]:,.0f})" * (kind != "serve") for kind in KINDS]
            rows.append([str(num_replicas), ", ".join(map(str, roles.values())), *cells])
            print(*rows[-1], sep=" | ", flush=True)
    print("\nMessages (and bytes) a second")
    print_table(["Replicas", "Gateways, targets, drafts", *KINDS.values()], rows)


if __name__ == "__main__":
    serve_with_counter() if sys.argv[1:2] == ["serve"] else main()
