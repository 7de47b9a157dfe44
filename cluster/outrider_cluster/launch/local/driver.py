"""The launcher's child: starts Ray, deploys the application, and takes Ray down if the launcher dies."""

import atexit
import importlib
import itertools
import logging
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from dataclasses import dataclass
from functools import partial

from outrider.errors import StartupError
from outrider_cluster.config.resolved import ResolvedSettings
from outrider_cluster.launch.local import fork_server
from outrider_cluster.launch.local.processes import kill_session
from outrider_cluster.launch.local.run_folder import RunFolder
from outrider_cluster.launch.local.stall import STALL_SECONDS
from outrider_cluster.launch.tls import http_options
from outrider_cluster.process_setup import importing_without_gc, protect_standard_streams
from outrider_cluster.startup_events import StartupEvents

logger = logging.getLogger(__name__)

_SETTLE_SECONDS = STALL_SECONDS / 2  # a draft or a trainer that hangs must not stop the start
_POLL_PERIOD_S = 2
_EVENTS_PERIOD_S, _LOOKS_FOR_EACH_STATUS = 0.1, 10


@dataclass(frozen=True)
class DriverConfig:
    resolved: ResolvedSettings
    host: str
    port: int
    run: RunFolder


def main() -> None:
    protect_standard_streams()  # the streams go to a file on the state disk, which may fill
    config: DriverConfig = pickle.load(sys.stdin.buffer)
    events = config.run.open_events()
    with events.reporting_errors("Ray"), importing_without_gc():
        import ray
        from ray import serve

        from outrider_cluster.applications import ApplicationBuilder, logging_config, wait_until_settled
        from outrider_cluster.deployments.discovery import SERVING
        from outrider_cluster.launch.local.node import start_ray

    # Ray gives a worker its GPUs only once it has an actor, and by then a prepared one might have started CUDA.
    is_prepared = not config.resolved.settings.reserved_gpus
    fork_server.start(config.run.path, partial(_import_engine, config.resolved.target) if is_prepared else None)
    drain = threading.Event()
    threading.Thread(target=_listen_to_launcher, args=[config.run, drain], daemon=True).start()
    with events.reporting_errors("Ray"):
        node = start_ray(config.run.ray_files)
        events.report("started")
        _check_gpus(config.resolved, ray.cluster_resources().get("GPU", 0))
        serve.start(
            http_options=http_options(config.resolved.settings, config.host, config.port),
            logging_config=logging_config(config.run.logs),
        )
    events.report("deploying")
    ApplicationBuilder(config.resolved, events, config.run.logs).submit(fork_server.PREPARED if is_prepared else None)
    if not _wait_until_serving(config.run.open_events()):
        # A replica that raises has already reported why, so this one was killed.
        events.report("crash", message="a replica died while starting, most likely for lack of memory")
        raise RuntimeError(serve.status().applications[SERVING].message)
    events.report("serving")
    for application in wait_until_settled(config.resolved, _SETTLE_SECONDS):
        logger.warning("%s has not started; serving goes on without it", application)
    events.report("deployed")
    while node.is_running:
        if drain.wait(_POLL_PERIOD_S):
            serve.delete(SERVING)
            return


def _import_engine(target: str) -> None:
    """Does the slowest part of the target's start that needs nothing from Ray."""
    with importing_without_gc():
        importlib.import_module("outrider.engine")
        from outrider.models.checkpoint import Checkpoint

        Checkpoint(target)  # transformers imports a family's modules when it first reads such a config


def _wait_until_serving(events: StartupEvents) -> bool:
    """Returns False if the gateway or the target has failed.

    Asking Serve takes milliseconds from the cores that load and time the model, so until then it is seldom asked.
    """
    from outrider_cluster.applications import is_starting, read_states, wait_for_applications
    from outrider_cluster.deployments.discovery import SERVING

    for look in itertools.count(1):
        time.sleep(_EVENTS_PERIOD_S)
        if any(event["kind"] == "loaded" for event in events.read_new()):
            break
        if look % _LOOKS_FOR_EACH_STATUS == 0 and not is_starting(read_states([SERVING])):
            break
    return not wait_for_applications([SERVING], period_s=_EVENTS_PERIOD_S)


def _check_gpus(resolved: ResolvedSettings, found: float) -> None:
    settings = resolved.settings
    if found and settings.device != "cpu" and settings.tensor_parallel > 1 and settings.target_gpus < 1:
        raise StartupError("--tensor-parallel needs --target-gpus 1, so that each rank has a GPU of its own")
    if (wanted := settings.reserved_gpus) > found + 1e-6:
        if not found and settings.device != "cpu":
            import torch

            from outrider.config import EngineConfig
            from outrider.kernels.select import choose_backend

            choose_backend(EngineConfig(device="cuda"), torch.float32)  # its error names the GPU driver needed
        raise StartupError(f"the replicas reserve {wanted:g} GPUs, but this machine has {found:g}")


def _listen_to_launcher(run: RunFolder, drain: threading.Event) -> None:
    try:
        # A byte asks for a drain. The launcher's end of the pipe closes when it ends, however it died.
        while os.read(sys.stdin.fileno(), 1):
            drain.set()
    finally:
        # The main thread may end as soon as it finds its raylet gone. The process must wait for this thread.
        atexit.register(threading.current_thread().join)
        shutil.rmtree(run.path, ignore_errors=True)  # before the kill too, in case Ray's own code ends the process
        kill_session(os.getsid(0))
        shutil.rmtree(run.path, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)  # this process too, and any that the main thread has just started


if __name__ == "__main__":
    main()
