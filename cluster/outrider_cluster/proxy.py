"""What runs inside Serve's proxy. RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names `middlewares`."""

import logging
import os

import ray
from starlette.middleware import Middleware
from uvicorn.config import HTTP_PROTOCOLS, WS_PROTOCOLS

from outrider.errors import StartupError
from outrider_cluster.config.metrics_port import read_metrics_port
from outrider_cluster.handover import Handover
from outrider_cluster.process_setup import bypass_proxy_for_grpc
from outrider_services.gateway.http.slow_readers import DropSlowReaders
from outrider_services.gateway.metrics.node_server import NodeServer


def middlewares() -> list[Middleware]:
    """Serve calls this before it starts its server, and offers no other place to set the process up."""
    # httptools drops the body of a request that offers `Upgrade: h2c`, as Java's client does. h11 keeps it.
    HTTP_PROTOCOLS["auto"] = HTTP_PROTOCOLS["h11"]
    # An offer of a WebSocket then reaches its route as a plain request, and gets that route's own status.
    WS_PROTOCOLS["auto"] = WS_PROTOCOLS["none"]
    bypass_proxy_for_grpc()
    _serve_metrics()
    found = [Middleware(DropSlowReaders)]
    # The chart sets the first, and KubeRay the second.
    if (service := os.environ.get("KUBERAY_SERVE_SERVICE")) and (cluster := os.environ.get("RAY_CLUSTER_NAME")):
        found.append(Middleware(Handover, cluster, service))
    return found


def _serve_metrics() -> None:
    """The head has no replica, and another node's may still be loading. Their metrics ports must answer even so."""
    try:
        if port := read_metrics_port():
            NodeServer(ray.util.get_node_ip_address(), port)
    except (OSError, StartupError) as error:  # requests must still be served
        logging.getLogger("ray.serve").warning("%s", error)
