"""/v1/models, which OpenAI's and Anthropic's APIs share."""

import time
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request

from outrider_services.gateway.errors import is_anthropic
from outrider_services.gateway.generation.intake import Intake
from outrider_services.gateway.generation.service import GenerationService


class ModelRoutes:
    def __init__(self, intake: Intake, service: GenerationService, *, learns: bool) -> None:
        self._intake = intake
        self._service = service
        self._learns = learns
        self._started = int(time.time())
        self.router = APIRouter()
        self.router.get("/v1/models")(self._list)
        self.router.get("/v1/models/{model:path}")(self._describe)

    async def _list(self, request: Request) -> dict[str, Any]:
        names = [model.name for model in self._intake.models]
        listing = {"object": "list", "data": [await self._describe(request, name) for name in names]}
        if is_anthropic(request.scope):
            return listing | {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return listing

    async def _describe(self, request: Request, model: str) -> dict[str, Any]:
        tenant = self._intake.identify_tenant(request)
        name, parent = self._intake.find_model(model)
        max_model_len = self._service.engine_info().max_model_len
        description = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "outrider",
            "parent": parent,
            "max_model_len": max_model_len,
            "learns_from_requests": self._learns and tenant.is_logged,
        }
        if is_anthropic(request.scope):
            created = datetime.fromtimestamp(self._started, UTC).isoformat()
            limits = {"max_input_tokens": max_model_len, "max_tokens": max_model_len}
            return description | {"type": "model", "display_name": name, "created_at": created} | limits
        return description
