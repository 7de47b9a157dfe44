"""The launcher's child: starts Ray, deploys the application, and takes Ray down if the launcher dies."""

import os
import pickle
import shutil
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider_cluster.local.processes import kill_session
from outrider_cluster.local.run_folder import RunFolder
from outrider_cluster.plan import Plan

_OBJECT_STORE_BYTES = 128 << 20  # only long prompts pass through it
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
    threading.Thread(target=_follow_launcher, args=[orders.run], daemon=True).start()
    events = orders.run.open_events()
    with events.reporting_errors("Ray"):
        import ray
        from ray import serve

        from outrider_cluster.deployments import build_application, build_trainer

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
        serve.start(
            http_options={"host": orders.host, "port": orders.port},
            logging_config={"enable_access_log": False, "logs_dir": str(orders.logs)},
        )
    events.report("deploying")
    try:
        serve.run(build_application(orders.plan, events, orders.logs))
    except RuntimeError:
        # A replica that raises has already reported why, so this one was killed.
        events.report("crash", message="a replica died while starting, most likely for lack of memory")
        raise
    if training := orders.plan.training:
        try:
            serve.run(build_trainer(orders.plan.storage, training, orders.logs), name="trainer", route_prefix=None)
        except RuntimeError:
            traceback.print_exc()  # serving goes on without it
    events.report("deployed")
    while not {"gcs_server", "raylet"} & {name for name, _ in node.dead_processes()}:
        time.sleep(_WATCH_PERIOD_S)


def _follow_launcher(run: RunFolder) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the launcher's end of the pipe closes, however it died
    kill_session(os.getsid(0))
    shutil.rmtree(run.path, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
