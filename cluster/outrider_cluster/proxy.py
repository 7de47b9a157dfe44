"""What runs inside Serve's proxy. RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names `middlewares`."""

import os

from starlette.middleware import Middleware
from uvicorn.config import HTTP_PROTOCOLS

from outrider_services.slow_readers import DropSlowReaders


def middlewares() -> list[Middleware]:
    """Serve calls this before it starts its server, and offers no other place to set the process up."""
    # httptools drops the body of a request that offers `Upgrade: h2c`, as Java's client does. h11 keeps it.
    HTTP_PROTOCOLS["auto"] = HTTP_PROTOCOLS["h11"]
    # gRPC would reach the gateways through any https_proxy or http_proxy. An empty grpc_proxy overrides both.
    os.environ["grpc_proxy"] = ""  # noqa: SIM112 (gRPC reads only this spelling)
    return [Middleware(DropSlowReaders)]
