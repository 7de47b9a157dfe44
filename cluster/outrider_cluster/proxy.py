"""What runs inside Serve's proxy. RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names `middlewares`."""

from starlette.middleware import Middleware

from outrider_services.slow_readers import DropSlowReaders


def middlewares() -> list[Middleware]:
    return [Middleware(DropSlowReaders)]
