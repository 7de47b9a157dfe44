"""Chat, completions and models, and /tokenize and /detokenize in vLLM's shape."""

import time
import uuid
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json
from starlette.types import Send

from outrider.errors import RequestError, shorten
from outrider.text.detokenizer import Detokenizer
from outrider_services.gateway.auth import Access, Tenant
from outrider_services.gateway.chat.conversation import Conversation
from outrider_services.gateway.errors import ApiError
from outrider_services.gateway.generation.requests import ChatRequest, GenerationRequest
from outrider_services.gateway.generation.service import Generation, GenerationService
from outrider_services.gateway.http.request_body import read_body
from outrider_services.gateway.http.responses import CancellableResponse, send_events, send_json
from outrider_services.gateway.metrics.requests import RequestRecord
from outrider_services.gateway.openai.choices import ChatChoiceWriter, ChoiceWriter, CompletionChoiceWriter
from outrider_services.gateway.openai.responses import END_OF_STREAM, ResponseWriter
from outrider_services.gateway.openai.schemas import (
    MAX_COUNTED_TOKENS,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    StreamOptions,
    TokenizeBody,
)


class OpenAIRoutes:
    def __init__(self, model: str, service: GenerationService, access: Access, *, learns: bool) -> None:
        self._model = model
        self._service = service
        self._access = access
        self._learns = learns
        self._started = int(time.time())
        self.router = APIRouter()
        self.router.post("/v1/chat/completions")(self._chat)
        self.router.post("/v1/completions")(self._complete)
        self.router.get("/v1/models")(self._list_models)
        self.router.get("/v1/models/{model:path}")(self._describe_model)
        self.router.post("/tokenize")(self._tokenize)
        self.router.post("/detokenize")(self._detokenize)

    async def _chat(self, request: Request) -> Response:
        return await self._accept(request, ChatBody, "chatcmpl")

    async def _complete(self, request: Request) -> Response:
        return await self._accept(request, CompletionBody, "cmpl")

    async def _accept(self, http_request: Request, body_type: type[GenerationBody], id_prefix: str) -> Response:
        def decode(content: dict[str, Any]) -> tuple[GenerationBody, GenerationRequest]:
            body = body_type.parse(content)
            return body, body.to_request()  # here, so that a large body is converted off the event loop too

        record = self._service.start_record(f"{id_prefix}-{uuid.uuid4().hex}")
        with record.recording_failure():
            tenant = self._access.identify_tenant(http_request)
            record.tenant = tenant.name
            body, request = await read_body(http_request, decode)
            self._check_model(body.model)
        stream_options = body.stream_options if body.stream else None
        return CancellableResponse(partial(self._respond, request, stream_options, tenant, record))

    async def _respond(
        self,
        request: GenerationRequest,
        stream_options: StreamOptions | None,
        tenant: Tenant,
        record: RequestRecord,
        send: Send,
    ) -> None:
        async with self._service.generate(request, tenant, record) as generation:
            writer = ResponseWriter(record.reply_id, self._model, generation, self._choice_writers(request, generation))
            del request  # it can take tens of megabytes, and the reply can take minutes
            if stream_options:
                await send_events(send, writer.chunks(stream_options), error_event=ApiError.body, end=END_OF_STREAM)
            else:
                await send_json(send, await writer.whole())

    def _choice_writers(self, request: GenerationRequest, generation: Generation) -> list[ChoiceWriter]:
        tokenizer = self._service.tokenizer
        if isinstance(request, ChatRequest):
            return [ChatChoiceWriter(tokenizer, has_tools=bool(request.conversation.tools)) for _ in generation.prompts]
        return [
            CompletionChoiceWriter(tokenizer, Detokenizer(tokenizer, prompt.token_ids, prompt.params))
            for prompt in generation.prompts
        ]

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
            "max_model_len": self._service.engine_info().max_model_len,
            "learns_from_requests": self._learns and tenant.is_logged,
        }

    async def _tokenize(self, request: Request) -> Response:
        def decode(content: dict[str, Any]) -> tuple[TokenizeBody, str | Conversation]:
            body = TokenizeBody.parse(content)
            return body, body.to_conversation() if body.prompt is None else body.prompt

        tenant = self._access.identify_tenant(request)
        body, source = await read_body(request, decode)
        self._check_model(body.model)
        max_model_len = self._service.engine_info().max_model_len
        limit = max(2 * max_model_len, MAX_COUNTED_TOKENS)
        try:
            tokens = await self._service.tokenize(
                source, tenant, max_tokens=limit, add_special_tokens=body.add_special_tokens is not False
            )
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            message = f"{error.param} has more than {limit} tokens, which is the limit of /tokenize"
            raise RequestError(message, error.param, "invalid_value") from None
        content = {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens}
        return Response(to_json(content), media_type="application/json")

    async def _detokenize(self, request: Request) -> dict[str, Any]:
        tenant = self._access.identify_tenant(request)
        body = await read_body(request, DetokenizeBody.parse)
        self._check_model(body.model)
        vocab_size = self._service.engine_info().vocab_size
        if (highest := max(body.tokens, default=0)) >= vocab_size:
            raise RequestError(f"tokens holds {highest}, but token ids run from 0 to {vocab_size - 1}", "tokens")
        return {"prompt": await self._service.detokenize(body.tokens, tenant)}

    def _check_model(self, model: str | None) -> None:
        if model is not None and model.rstrip("/") != self._model.rstrip("/"):  # a path loses its trailing slash
            message = f"there is no model {shorten(model)!r}; this server has {self._model!r}"
            raise ApiError(404, message, "model", "model_not_found")
