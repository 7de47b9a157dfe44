"""`outrider serve --ray-address`: deploys on a running Ray cluster, and takes it all down again on a signal."""

import logging
import re
import signal

import ray
from ray import serve

from outrider.errors import StartupError, first_line
from outrider_cluster.applications import Builder, logging_config, wait_until_settled
from outrider_cluster.directory import DRAFTING, SERVING, TRAINING
from outrider_cluster.plan import plan_for_cluster
from outrider_cluster.settings import Settings


def join(settings: Settings) -> None:
    plan = plan_for_cluster(settings)
    if not settings.port:
        raise StartupError("--port 0 cannot be used with --ray-address: every node's proxy needs the same port")
    try:
        ray.init(address=settings.ray_address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # it raises many kinds
        raise StartupError(f"cannot join the Ray cluster at {settings.ray_address}: {first_line(error)}") from error
    if {SERVING, DRAFTING, TRAINING} & serve.status().applications.keys():
        raise StartupError("Outrider already runs on this Ray cluster; stop it first, if need be with `serve shutdown`")
    for number in (signal.SIGINT, signal.SIGTERM):  # a script's background job starts with the first ignored
        signal.signal(number, signal.default_int_handler)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=logging_config(None))
        print("Starting the replicas. One that has no node yet waits for it: see `ray status`.", flush=True)
        Builder(plan).deploy()
        if not plan.access.tenants:
            print("Warning: anyone who can reach the cluster can use this server; set --api-key")
        print(f"Outrider is ready at http://{settings.host}:{settings.port}/v1 on the head node", flush=True)
        for application in wait_until_settled(plan):
            print(
                f"Warning: {application} did not start, and serving goes on without it; see `serve status`", flush=True
            )
        signal.pause()
    except KeyboardInterrupt:
        print("Draining", flush=True)
    except RuntimeError as error:
        raise StartupError(_find_cause() or first_line(error)) from error
    finally:
        for application in (SERVING, DRAFTING, TRAINING):
            serve.delete(application)


def _find_cause() -> str | None:
    """The last exception in the traceback that Serve kept of a replica."""
    application = serve.status().applications.get(SERVING)
    for name, deployment in application.deployments.items() if application else ():
        if causes := re.findall(r"^[\w.]+Error: (.*)", deployment.message, re.MULTILINE):
            return f"the {name.lower()} failed to start: {causes[-1]}"
    return None
