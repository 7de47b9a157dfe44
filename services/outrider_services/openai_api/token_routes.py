"""/tokenize and /detokenize, in vLLM's shape."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from outrider.errors import RequestError
from outrider_services.access import Access
from outrider_services.capacity import Capacity
from outrider_services.openai_api.bodies import DetokenizeBody, TokenizeBody
from outrider_services.openai_api.preparation import Preparer
from outrider_services.target.pool import TargetPool
from outrider_services.transport import read_json_object

_MIN_COUNTABLE_TOKENS = 1 << 17  # callers count a text to learn whether it fits


class TokenRoutes:
    def __init__(
        self,
        preparer: Preparer,
        targets: TargetPool,
        access: Access,
        capacity: Capacity,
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
        body = TokenizeBody.parse(await read_json_object(request))
        self._check_model(body.model)
        context = self._targets.require_ready().max_model_len
        source = self._preparer.describe_chat(body) if body.prompt is None else body.prompt
        with self._capacity.reserve(1, "prompt", tenant.name, is_shared=self._access.is_shared):
            tokens = await self._preparer.encoder.encode(
                source, max(context, _MIN_COUNTABLE_TOKENS), add_special_tokens=body.add_special_tokens is not False
            )
        content = {"count": len(tokens), "max_model_len": context, "tokens": tokens}
        return Response(to_json(content), media_type="application/json")

    async def _detokenize(self, request: Request) -> dict[str, Any]:
        tenant = self._access.identify_tenant(request)
        body = DetokenizeBody.parse(await read_json_object(request))
        self._check_model(body.model)
        size = self._targets.require_ready().vocab_size
        if (highest := max(body.tokens, default=0)) >= size:
            raise RequestError(f"tokens holds {highest}, but token ids run from 0 to {size - 1}", "tokens")
        with self._capacity.reserve(1, "prompt", tenant.name, is_shared=self._access.is_shared):
            return {"prompt": await self._preparer.encoder.decode(body.tokens)}
