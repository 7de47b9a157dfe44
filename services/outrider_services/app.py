"""The gateway's web application."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.errors import RequestError
from outrider.tokenizer import Tokenizer
from outrider_learning.errors import Conflict, LearningError, NotFound
from outrider_services.access import Access
from outrider_services.admin.routes import LearningRoutes
from outrider_services.capacity import Capacity
from outrider_services.errors import ApiError
from outrider_services.openai_api.routes import OpenAIRoutes
from outrider_services.target.client import TargetClient
from outrider_services.target.link import TargetLink


def create_app(
    link: TargetLink,
    tokenizer: Tokenizer,
    *,
    model: str,
    access: Access,
    learning: LearningRoutes,
    max_requests: int,
    identity: Mapping[str, Any],
) -> FastAPI:
    """`identity` is this replica's pid and node, for /admin/status."""
    target = TargetClient(link)
    capacity = Capacity(max_requests)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # Started outside any request: Ray cancels the calls made under a request when its client leaves.
        connection = asyncio.create_task(target.stay_connected())
        yield
        connection.cancel()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, RequestError, LearningError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.include_router(OpenAIRoutes(model, tokenizer, target, access, capacity, logs=learning.is_on).router)
    app.include_router(learning.router)

    @app.get("/health")
    async def health() -> dict[str, str]:
        target.require_ready()
        return {"status": "ok"}

    @app.get("/admin/status")
    async def status(request: Request) -> dict[str, Any]:
        access.require_admin(request)
        targets, (summary, trainers) = await asyncio.gather(target.replicas(), learning.status())
        load = {"requests": capacity.in_use, "max_requests": capacity.limit, "refused_requests": capacity.refused}
        gateway = {"role": "gateway", **identity, "draft_version": None, **load}
        return {"model": model, "replicas": [gateway, *targets, *trainers], "learning": summary}

    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case RequestError():
            return ApiError(400, str(error), error.param, error.code).response()
        case LearningError():
            status = 404 if isinstance(error, NotFound) else 409 if isinstance(error, Conflict) else 503
            return ApiError(status, str(error)).response()
        case HTTPException():
            response = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return ApiError(400, "the body ended early").response()
    return ApiError(500, "internal error; the server's log has the cause").response()
