"""The routes that report on the whole cluster: /admin/status and /metrics."""

import asyncio
import time
from itertools import chain
from typing import Any

from fastapi import APIRouter, Request, Response

from outrider_services.gateway.admin.routes import AdminRoutes
from outrider_services.gateway.auth import Access
from outrider_services.gateway.metrics import exposition, vllm_names
from outrider_services.gateway.metrics.definitions import read_metrics
from outrider_services.rpc.discovery import Discovery, Role

_TIMEOUT_S = 8  # Prometheus waits for 10
_TRAINER_TIMEOUT_S = 1


class MonitoringRoutes:
    def __init__(
        self,
        model: str,
        discovery: Discovery,
        roles: list[Role],
        learning: AdminRoutes,
        access: Access,
        *,
        vllm_metrics: bool,
    ) -> None:
        self._model = model
        self._discovery = discovery
        self._roles = roles
        self._learning = learning
        self._access = access
        self._vllm_metrics = vllm_metrics
        self._scrape = (-float("inf"), b"")
        self._scraping = asyncio.Lock()
        self.router = APIRouter()
        self.router.get("/admin/status")(self._show_status)
        self.router.get("/metrics")(self._show_metrics)

    async def _show_status(self, request: Request) -> dict[str, Any]:
        self._access.require_admin(request)
        return await self._gather_status()

    async def _show_metrics(self) -> Response:
        async with self._scraping:
            if time.monotonic() > self._scrape[0] + exposition.LIFETIME_S:
                status, requests = await asyncio.gather(
                    self._gather_status(), self._discovery.ask("gateway", "metrics", _TIMEOUT_S)
                )
                families = [*read_metrics(status), *chain(*requests)]
                shown = vllm_names.select(status, families, is_on=self._vllm_metrics, engine="0")
                self._scrape = time.monotonic(), exposition.render(shown)
        return Response(self._scrape[1], media_type=exposition.CONTENT_TYPE)

    async def _gather_status(self) -> dict[str, Any]:
        asking = asyncio.gather(*(self._discovery.ask(role, "status", _TIMEOUT_S) for role in self._roles))
        by_role, (summary, trainers) = await asyncio.gather(asking, self._learning.status())
        replicas = [entry for entries in by_role for entry in sorted(entries, key=lambda entry: entry["replica"])]
        if self._learning.is_on and not trainers:  # it reports through the registry, which it may be unable to write
            errors = await self._discovery.ask("trainer", "error", _TRAINER_TIMEOUT_S)
            summary["trainer_error"] = next(filter(None, errors), None)
        return {"model": self._model, "replicas": replicas + trainers, "learning": summary}
