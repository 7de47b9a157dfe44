"""/tokenize and /detokenize, in vLLM's shape."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from outrider.errors import RequestError
from outrider_services.gateway.admission import Admission
from outrider_services.gateway.auth import Access
from outrider_services.gateway.http.request_body import read_body
from outrider_services.gateway.openai.preparation import Preparer
from outrider_services.gateway.openai.schemas import MAX_COUNTED_TOKENS, DetokenizeBody, TokenizeBody
from outrider_services.gateway.targets.pool import TargetPool


class TokenRoutes:
    def __init__(
        self,
        preparer: Preparer,
        targets: TargetPool,
        access: Access,
        capacity: Admission,
        check_model: Callable[[str | None], None],
    ) -> None:
        self._preparer = preparer
        self._targets = targets
        self._access = access
        self._capacity = capacity
        self._check_model = check_model
        self.router = APIRouter()
        self.router.post("/tokenize")(self._tokenize)
        self.router.post("/detokenize")(self._detokenize)

    async def _tokenize(self, request: Request) -> Response:
        tenant = self._access.identify_tenant(request)
        body = await read_body(request, TokenizeBody.parse)
        self._check_model(body.model)
        context = self._targets.require_ready().max_model_len
        with self._capacity.reserve(1, "prompt", tenant.name, is_shared=self._access.is_shared):
            tokens = await self._encode(body, max(2 * context, MAX_COUNTED_TOKENS))
        content = {"count": len(tokens), "max_model_len": context, "tokens": tokens}
        return Response(to_json(content), media_type="application/json")

    async def _encode(self, body: TokenizeBody, limit: int) -> list[int]:
        source = await asyncio.to_thread(self._preparer.describe_chat, body) if body.prompt is None else body.prompt
        add_start = body.add_special_tokens is not False
        try:  # the encoder lets through twice the context that it is given
            return await self._preparer.encoder.encode(source, limit // 2, add_special_tokens=add_start)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            message = f"{error.param} has more than {limit} tokens, which is the limit of /tokenize"
            raise RequestError(message, error.param, "invalid_value") from None

    async def _detokenize(self, request: Request) -> dict[str, Any]:
        tenant = self._access.identify_tenant(request)
        body = await read_body(request, DetokenizeBody.parse)
        self._check_model(body.model)
        size = self._targets.require_ready().vocab_size
        if (highest := max(body.tokens, default=0)) >= size:
            raise RequestError(f"tokens holds {highest}, but token ids run from 0 to {size - 1}", "tokens")
        with self._capacity.reserve(1, "prompt", tenant.name, is_shared=self._access.is_shared):
            return {"prompt": await self._preparer.encoder.decode(body.tokens)}
