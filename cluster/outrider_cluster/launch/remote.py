"""`outrider serve --ray-address`: deploys on a running Ray cluster, and takes it all down again on a signal."""

import logging
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress

import ray
from ray import serve
from ray._private import ray_constants
from ray.exceptions import RayError
from ray.serve import context as serve_context
from ray.serve.config import HTTPOptions

from outrider.errors import StartupError, first_line
from outrider_cluster.applications import ApplicationBuilder, logging_config, wait_until_settled
from outrider_cluster.config.expectations import suggest_draft
from outrider_cluster.config.resolved import resolve_for_cluster
from outrider_cluster.config.settings import Settings
from outrider_cluster.deployments.discovery import DRAFTING, SERVING, TRAINING
from outrider_cluster.launch.tls import http_options, load_tls, server_url
from outrider_cluster.process_setup import NORMAL_PRIORITY, on_stop_signals

# Serve's controller and proxies inherit these, if it is this command that starts them.
_SERVE_VARIABLES = NORMAL_PRIORITY | {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "outrider_cluster.proxy.middlewares"}
_REPORT_PERIOD_S = 30


def join(settings: Settings) -> None:
    resolved = resolve_for_cluster(settings)
    if not settings.port:
        raise StartupError("--port 0 cannot be used with --ray-address: every node's proxy needs the same port")
    load_tls(settings)
    _connect(str(settings.ray_address))
    if {SERVING, DRAFTING, TRAINING} & serve.status().applications.keys():
        raise StartupError("Outrider already runs on this Ray cluster; stop it first, if need be with `serve shutdown`")
    wanted = HTTPOptions(**http_options(settings, settings.host, settings.port))
    proxy = _find_running_proxy() or wanted
    if settings.ssl_certfile:
        _require_https(resolved.settings, wanted, proxy)
    on_stop_signals(lambda: signal.default_int_handler(signal.SIGINT, None))
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        serve.start(http_options=wanted, logging_config=logging_config(None))
        print("Starting the replicas. One that has no node yet waits for it: see `ray status`.", flush=True)
        with _reporting_delays():
            ApplicationBuilder(resolved).deploy()
        for notice in suggest_draft(settings):
            print(f"Note: {notice}")
        if resolved.access.is_keyless:
            print("Warning: anyone who can reach the cluster can use this server (--keyless)")
        if not resolved.access.admin_digest:
            print("Warning: the admin routes are closed, since a cluster needs --admin-key for them")
        url = server_url(str(proxy.host), proxy.port, is_https=bool(proxy.ssl_certfile))
        print(f"Outrider is ready at {url}/v1 on the head node", flush=True)
        for application in wait_until_settled(resolved):
            print(
                f"Warning: {application} did not start, and serving goes on without it; see `serve status`", flush=True
            )
        signal.pause()
    except KeyboardInterrupt:
        print("Draining", flush=True)
    except (RuntimeError, TimeoutError) as error:
        raise StartupError(_find_cause() or first_line(error)) from error
    finally:
        for application in (SERVING, DRAFTING, TRAINING):
            serve.delete(application)


def _connect(address: str) -> None:
    # Under `uv run`, Ray would upload the working directory and start every replica through uv.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        with chdir("/"):  # Ray puts the working directory first on every replica's import path
            ray.init(
                address, log_to_driver=False, logging_level=logging.ERROR, runtime_env={"env_vars": _SERVE_VARIABLES}
            )
    except Exception as error:  # it raises many kinds
        raise StartupError(f"cannot join the Ray cluster at {address}: {first_line(error)}") from error


def _find_running_proxy() -> HTTPOptions | None:
    """Serve outlives its applications, and keeps the HTTP options that it was started with."""
    client = serve_context._get_global_client(raise_if_no_controller_running=False)
    return client.http_config if client else None


def _require_https(settings: Settings, wanted: HTTPOptions, proxy: HTTPOptions) -> None:
    if (proxy.ssl_certfile, proxy.ssl_keyfile) != (wanted.ssl_certfile, wanted.ssl_keyfile):
        state = "with other TLS files" if proxy.ssl_certfile else "without TLS"
        raise StartupError(
            f"Serve's proxy already runs on this cluster {state}, and cannot be changed; "
            "`serve shutdown` stops it, with all of Serve's applications"
        )
    on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
    try:
        problem = ray.get(on_head(_find_tls_problem).remote(settings))
    except RayError as error:
        problem = f"the certificate could not be checked: {str(error).strip().splitlines()[-1]}"
    if problem:
        raise StartupError(f"on the cluster's head node, {problem}")


def _find_tls_problem(settings: Settings) -> str | None:
    """Runs where the proxy will, since Serve starts its applications even if its proxy cannot listen."""
    from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY

    if RAY_SERVE_ENABLE_HA_PROXY:
        return "RAY_SERVE_ENABLE_HA_PROXY is set, and Serve's HAProxy has no TLS"
    try:
        load_tls(settings)
    except StartupError as error:
        return str(error)
    return None


@contextmanager
def _reporting_delays() -> Iterator[None]:
    """Prints what the start is waiting for. It has no timeout, since a cluster may take long to find a node."""
    done, reported = threading.Event(), set()

    def report() -> None:
        while not done.wait(_REPORT_PERIOD_S):
            with suppress(Exception):  # if Serve is gone, the main thread says so
                for name, deployment in serve.status().applications[SERVING].deployments.items():
                    line = f"Waiting for the {name.lower()}. {deployment.message}".strip().splitlines()[0]
                    if deployment.status != "HEALTHY" and line not in reported:
                        reported.add(line)
                        print(line, flush=True)

    threading.Thread(target=report, name="start-up-report", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _find_cause() -> str | None:
    """Returns the last exception in the traceback that Serve kept of a failed replica, if there is one."""
    application = serve.status().applications.get(SERVING)
    for name, deployment in application.deployments.items() if application else ():
        if causes := re.findall(r"^[\w.]+Error: (.*)", deployment.message, re.MULTILINE):
            return f"the {name.lower()} failed to start: {causes[-1]}"
    return None
