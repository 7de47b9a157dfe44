"""The launcher's child: starts Ray, deploys the application, and takes Ray down if the launcher dies."""

import os
import pickle
import shutil
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.errors import StartupError
from outrider_cluster.local.processes import kill_session
from outrider_cluster.local.run_folder import RunFolder
from outrider_cluster.plan import Plan

_OBJECT_STORE_BYTES = 128 << 20  # next to nothing passes through it
_WATCH_PERIOD_S = 2


@dataclass(frozen=True)
class Orders:
    plan: Plan
    host: str
    port: int
    run: RunFolder
    logs: Path


def main() -> None:
    orders: Orders = pickle.load(sys.stdin.buffer)
    drain = threading.Event()
    threading.Thread(target=_follow_launcher, args=[orders.run, drain], daemon=True).start()
    events = orders.run.open_events()
    with events.reporting_errors("Ray"):
        import ray
        from ray import serve

        from outrider_cluster.applications import Builder, logging_config, wait_until_settled
        from outrider_cluster.directory import SERVING

        ray.init(
            address="local",  # always a new cluster
            num_cpus=0,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=str(orders.run.ray_files),
        )
        # ray.init has no option to leave these out, and on one machine they only burn CPU time and 270 MB.
        node: Any = ray._private.worker._global_node
        for stop in (node.kill_monitor, node.kill_log_monitor, node.kill_dashboard):
            stop(check_alive=False)
        _check_gpus(orders.plan, ray.cluster_resources().get("GPU", 0))
        serve.start(
            http_options={"host": orders.host, "port": orders.port},
            logging_config=logging_config(orders.logs),
        )
    events.report("deploying")
    try:
        Builder(orders.plan, events, orders.logs).deploy()
    except RuntimeError:
        # A replica that raises has already reported why, so this one was killed.
        events.report("crash", message="a replica died while starting, most likely for lack of memory")
        raise
    for application in wait_until_settled(orders.plan):
        print(f"{application} did not start; serving goes on without it", file=sys.stderr)
    events.report("deployed")
    while not {"gcs_server", "raylet"} & {name for name, _ in node.dead_processes()}:
        if drain.wait(_WATCH_PERIOD_S):
            serve.delete(SERVING)
            return


def _check_gpus(plan: Plan, found: float) -> None:
    settings = plan.settings
    wanted = settings.target_gpus * settings.tensor_parallel * settings.target_replicas
    wanted += settings.draft_gpus * settings.draft_replicas
    if found and settings.device != "cpu" and settings.tensor_parallel > 1 and settings.target_gpus < 1:
        raise StartupError("--tensor-parallel needs --target-gpus 1, so that each rank has a GPU of its own")
    if (wanted := wanted + settings.trainer_gpus * plan.trains) > found + 1e-6:
        raise StartupError(f"the replicas reserve {wanted:g} GPUs, but this machine has {found:g}")


def _follow_launcher(run: RunFolder, drain: threading.Event) -> None:
    # A byte asks for a drain. The launcher's end of the pipe closes when it ends, however it died.
    while os.read(sys.stdin.fileno(), 1):
        drain.set()
    # Before the kill too: this process may end by itself as soon as it finds its raylet gone.
    shutil.rmtree(run.path, ignore_errors=True)
    kill_session(os.getsid(0))
    shutil.rmtree(run.path, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
