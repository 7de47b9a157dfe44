"""Chat, completions and models."""

import asyncio
import time
import uuid
from collections.abc import Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.types import Send

from outrider.errors import shorten
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.admission import Admission
from outrider_services.gateway.auth import Access, Tenant
from outrider_services.gateway.errors import ApiError
from outrider_services.gateway.http.request_body import read_body
from outrider_services.gateway.http.responses import CancellableResponse, send_events, send_json
from outrider_services.gateway.metrics.requests import RequestMetrics, RequestRecord
from outrider_services.gateway.openai.preparation import Preparer
from outrider_services.gateway.openai.responses import Reply
from outrider_services.gateway.openai.schemas import Body, ChatBody, CompletionBody
from outrider_services.gateway.openai.tokenize import TokenRoutes
from outrider_services.gateway.targets.pool import Outputs, TargetPool
from outrider_services.rpc.messages import Submit


class OpenAIRoutes:
    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        targets: TargetPool,
        access: Access,
        capacity: Admission,
        metrics: RequestMetrics,
        *,
        logs: bool,
        timeout_seconds: float,
        sampling_defaults: Mapping[str, Any],
    ) -> None:
        self._logs = logs
        self._model = model
        self._timeout_seconds = timeout_seconds
        self._sampling_defaults = sampling_defaults
        self._targets = targets
        self._metrics = metrics
        self._access = access
        self._capacity = capacity
        self._started = int(time.time())
        self._preparer = Preparer(tokenizer)
        self.router = APIRouter()
        self.router.post("/v1/chat/completions")(self._chat)
        self.router.post("/v1/completions")(self._complete)
        self.router.get("/v1/models")(self._list_models)
        self.router.get("/v1/models/{model:path}")(self._describe_model)
        self.router.include_router(TokenRoutes(self._preparer, targets, access, capacity, self._check_model).router)

    async def _chat(self, request: Request) -> Response:
        return await self._accept(request, ChatBody, "chatcmpl")

    async def _complete(self, request: Request) -> Response:
        return await self._accept(request, CompletionBody, "cmpl")

    async def _list_models(self, request: Request) -> dict[str, Any]:
        return {"object": "list", "data": [await self._describe_model(request, self._model)]}

    async def _describe_model(self, request: Request, model: str) -> dict[str, Any]:
        tenant = self._access.identify_tenant(request)
        self._check_model(model)
        return {
            "id": self._model,
            "object": "model",
            "created": self._started,
            "owned_by": "outrider",
            "max_model_len": self._targets.require_ready().max_model_len,
            "learns_from_requests": self._logs and tenant.is_logged,
        }

    async def _accept(self, request: Request, body_type: type[Body], id_prefix: str) -> Response:
        record = RequestRecord(self._metrics, f"{id_prefix}-{uuid.uuid4().hex}")
        with record.failing():
            tenant = self._access.identify_tenant(request)
            record.tenant = tenant.name
            body = await read_body(request, body_type.parse)
            self._check_model(body.model)
        body.fill(self._sampling_defaults)
        if not tenant.may_store:
            body.store = False
        return CancellableResponse(partial(self._generate, body, tenant, record))

    async def _generate(self, body: Body, tenant: Tenant, record: RequestRecord, send: Send) -> None:
        deadline = asyncio.get_running_loop().time() + self._timeout_seconds
        count, param = body.num_prompts * body.n, "n" if body.n > 1 else "prompt"
        with record.failing():
            context = self._targets.require_ready().max_model_len
            with self._capacity.reserve(count, param, tenant.name, is_shared=self._access.is_shared):
                prepared = await self._preparer.prepare(body, record.reply_id, context)
                reply = Reply(record.reply_id, self._model, prepared, body.n)
                submit = Submit(
                    prepared.prompts, tenant.name, tenant.is_logged, prepared.grammar_source, record.arrived
                )
                stream_options = body.stream_options if body.stream else None
                del body  # it can take tens of megabytes, and the reply can take minutes
                async with aclosing(self._targets.generate(submit)) as generated:
                    outputs = record.following(self._until(deadline, generated))
                    if stream_options:
                        await send_events(send, reply.chunks(outputs, stream_options))
                    else:
                        await send_json(send, await reply.whole(outputs))

    async def _until(self, deadline: float, outputs: Outputs) -> Outputs:
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    item = await anext(outputs, None)
            except TimeoutError:
                message = f"the request was not finished within {self._timeout_seconds:g} s"
                raise ApiError(408, message, code="request_timeout") from None
            if item is None:
                return
            yield item

    def _check_model(self, model: str | None) -> None:
        if model is not None and model.rstrip("/") != self._model.rstrip("/"):  # a path loses its trailing slash
            message = f"there is no model {shorten(model)!r}; this server has {self._model!r}"
            raise ApiError(404, message, "model", "model_not_found")
