"""The Gateway deployment: serves the HTTP APIs and sends tokens to the targets. It never imports torch."""

import asyncio
import sys
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp

from outrider.hub import fetch_tokenizer
from outrider.model_files.generation_config import read_sampling_defaults
from outrider_cluster.config.keys_file import KeysFollower
from outrider_cluster.config.resolved import ResolvedSettings
from outrider_cluster.deployments import replica
from outrider_cluster.deployments.discovery import SERVING, ServeDiscovery
from outrider_cluster.deployments.target_facts import ask_target
from outrider_cluster.startup_events import StartupEvents

if TYPE_CHECKING:
    from outrider.text.tokenizer import Tokenizer


class Gateway:
    def __init__(self, plan: ResolvedSettings, events: StartupEvents, target: object) -> None:
        """`target` only puts that deployment in this application."""
        self._plan = plan
        self._events = events
        self._directory = ServeDiscovery()

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        plan, settings = self._plan, self._plan.settings
        with self._events.reporting_errors("the gateway"):
            identity = replica.enter(SERVING, settings.state_dir)
            tokenizer, sampling_defaults = await asyncio.to_thread(self._read_model)
            from outrider_services.gateway.admin.routes import LearningRoutes
            from outrider_services.gateway.app import GatewayApp

            _, found = await ask_target(plan)
            if settings.keys_file:
                keys = KeysFollower(settings.keys_file, plan.access)
                await keys.refresh()  # the plan's may be revoked by now
                self._following_keys = asyncio.create_task(keys.follow())
            self._app = GatewayApp(
                self._directory,
                tokenizer,
                model=settings.model_name,
                access=plan.access,
                learning=LearningRoutes(found.storage, found.bases, plan.access, self._directory, learn=settings.learn),
                max_requests=settings.max_requests,
                failover_seconds=settings.failover_seconds,
                timeout_seconds=settings.request_timeout_seconds,
                cors_origins=settings.cors_origins.split(",") if settings.cors_origins else [],
                is_split=plan.is_split,
                identity=identity,
                sampling_defaults=sampling_defaults,
            )
        return self._app.asgi

    async def status(self) -> dict[str, Any]:
        return replica.with_errors(self._app.status(), self._directory.error)

    async def consent(self) -> frozenset[str]:
        return self._plan.access.consenting

    async def metrics(self) -> object:
        return self._app.metrics()

    def _read_model(self) -> tuple["Tokenizer", dict[str, Any]]:
        """Its tokenizer, and its defaults for sampling."""
        # transformers imports torch wherever it can: 4 s and 500 MB that a tokenizer has no use for.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        from outrider.text.tokenizer import Tokenizer

        folder = fetch_tokenizer(self._plan.target)
        defaults = {} if self._plan.settings.generation_config == "none" else read_sampling_defaults(folder)
        return Tokenizer(folder, self._plan.chat_template), defaults
