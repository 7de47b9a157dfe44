"""The Ray Serve deployments.

Every Serve process imports this module, so whatever pulls in torch or transformers is imported by the replica alone.
"""

import asyncio
import importlib
import logging
import sys
import threading
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp

from outrider.hub import fetch_model, fetch_tokenizer
from outrider.model_files.generation_config import read_sampling_defaults
from outrider.names import MODEL
from outrider.speculative.drafters.remote.client import RemoteDrafter
from outrider_cluster.config.keys_file import KeysFollower
from outrider_cluster.config.resolved import Learning, ResolvedSettings
from outrider_cluster.deployments import replica
from outrider_cluster.deployments.discovery import DRAFTING, SERVING, TRAINING, ServeDiscovery
from outrider_cluster.deployments.ranks import RankTasks
from outrider_cluster.launch.events import StartupEvents
from outrider_learning.errors import Unavailable
from outrider_learning.last_error import LastError, first_error
from outrider_learning.serving.hooks import DraftLearning, TargetLearning
from outrider_learning.storage.fingerprint import ModelFacts, inspect_model
from outrider_services.rpc.socket import Address
from outrider_services.workers.draft import DraftHost
from outrider_services.workers.draft_binding import stay_bound
from outrider_services.workers.target import EngineHost

if TYPE_CHECKING:
    from outrider.engine import Engine
    from outrider.speculative.drafters.remote.server import DraftServer
    from outrider.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_CONSENT_TIMEOUT_S = 3


@dataclass(frozen=True)
class TargetFacts:
    """The other replicas ask a target for these, so that only targets download its weights."""

    model: ModelFacts
    vocab_size: int
    max_domains: int


class Target:
    async def __init__(self, plan: ResolvedSettings, events: StartupEvents) -> None:  # type: ignore[misc]
        settings = plan.settings
        remote = RemoteDrafter(settings.draft_deadline_ms / 1000, time.perf_counter) if plan.is_split else None

        def build_engine() -> "Engine":
            from outrider.engine import Engine

            options: dict[str, Any] = plan.engine_options | {
                "remote": remote,
                "ranks": ranks.describe() if ranks else None,
            }
            return Engine(folder, plan.drafts, on_progress=events.report_progress, **options)

        with events.reporting_errors("the target"):
            identity = replica.enter(SERVING, settings.state_dir)
            folder = await asyncio.to_thread(fetch_model, plan.target)
            self._model = await asyncio.to_thread(inspect_model, folder)
            found = await asyncio.to_thread(plan.find_learning, self._model)
            held = {drafter: base for drafter, base in found.bases.items() if not (remote and drafter == MODEL)}
            learning = TargetLearning(found.storage, held, logs=plan.trains)
            host = EngineHost(build_engine, learning, identity)
            ranks = RankTasks(settings.tensor_parallel, settings.target_gpus) if settings.tensor_parallel > 1 else None
            await (ranks.guard if ranks else asyncio.ensure_future)(host.start(replica.node_address()))
        self._host, self._ranks = host, ranks
        for line in await asyncio.to_thread(learning.deployment.describe_left_behind):
            logger.warning("%s", line)
        self._directory, self._binding_problem = ServeDiscovery(), LastError("binding to a draft")
        if remote:
            binding = stay_bound(remote, self._directory, replica.rank, self._binding_problem)
            self._binding = asyncio.create_task(binding)
        events.report("loaded", info=asdict(host.info))
        self._mark_ready = partial(replica.mark_ready, settings.state_dir, "target")
        self._mark_ready()

    async def check_health(self) -> None:
        self._host.check_health()
        self._mark_ready()

    async def address(self) -> Address:
        return self._host.address()

    async def facts(self) -> TargetFacts:
        return TargetFacts(self._model, self._host.info.vocab_size, self._host.info.max_domains)

    async def status(self) -> dict[str, Any]:
        return _with_errors(await self._host.status(), self._binding_problem.message, self._directory.error)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        status = await self._host.status()
        return {
            "queued_tokens": status["queued_tokens"],
            "cache_use": 1 - status["free_blocks"] / status["total_blocks"],
        }

    async def __del__(self) -> None:
        if hasattr(self, "_host"):
            await self._host.drain()
            await self._host.stop()


class Draft:
    async def __init__(self, plan: ResolvedSettings, events: StartupEvents) -> None:  # type: ignore[misc]
        def build_service() -> "DraftServer":
            from outrider.builder import build_draft_server

            options = plan.draft_options | {"on_progress": events.report_progress}
            return build_draft_server(str(found.bases[MODEL]), target.model.dtype, target.vocab_size, **options)

        with events.reporting_errors("the draft"):
            identity = replica.enter(DRAFTING, plan.settings.state_dir)
            await asyncio.to_thread(importlib.import_module, "outrider.builder")  # seconds, while the target loads
            target, found = await _ask_target(plan)
            self._host = DraftHost(build_service, DraftLearning(found.storage, {MODEL: found.bases[MODEL]}), identity)
            await self._host.start(replica.node_address())
        self._last_reading = (time.monotonic(), 0.0)
        self._mark_ready = partial(replica.mark_ready, plan.settings.state_dir, "draft")
        self._mark_ready()

    async def check_health(self) -> None:
        self._host.check_health()
        self._mark_ready()

    async def address(self) -> Address:
        return await self._host.address()

    async def status(self) -> dict[str, Any]:
        return await self._host.status()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        then, busy_then = self._last_reading
        busy_now = (await self._host.status())["busy_seconds"]
        self._last_reading = time.monotonic(), busy_now
        return {"busy": (busy_now - busy_then) / (time.monotonic() - then)}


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

            _, found = await _ask_target(plan)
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
        return _with_errors(self._app.status(), self._directory.error)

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


class Trainer:
    async def __init__(self, plan: ResolvedSettings) -> None:  # type: ignore[misc]
        from outrider_learning.supervisor.supervisor import Supervisor

        self._stopping = threading.Event()
        identity = replica.enter(TRAINING, plan.settings.state_dir)
        target, found = await _ask_target(plan)
        assert found.training is not None
        training = replace(found.training, max_domains=target.max_domains)
        self._loop, self._directory = asyncio.get_running_loop(), ServeDiscovery()
        ask_consent = self._ask_gateways if plan.settings.keys_file else lambda: plan.access.consenting
        supervisor = Supervisor(found.storage, training, identity, ask_consent)
        self._supervisor = supervisor
        self._thread = threading.Thread(target=supervisor.run, args=[self._stopping], name="trainer", daemon=True)
        self._thread.start()
        self._mark_ready = partial(replica.mark_ready, plan.settings.state_dir, "trainer")
        self._mark_ready()

    async def check_health(self) -> None:
        if not self._thread.is_alive():
            raise RuntimeError("the trainer's thread has stopped")
        self._mark_ready()

    async def error(self) -> str | None:
        """Its status goes through the registry. This is for when it cannot."""
        return self._supervisor.error

    def __del__(self) -> None:
        self._stopping.set()

    def _ask_gateways(self) -> frozenset[str]:
        """Only they have the keys file. While a change spreads among them, one refusal is enough."""
        asking = self._directory.ask("gateway", "consent", _CONSENT_TIMEOUT_S)
        if not (answers := asyncio.run_coroutine_threadsafe(asking, self._loop).result()):
            raise Unavailable("no gateway says which tenants are opted in")
        return frozenset[str].intersection(*answers)


def _with_errors(status: dict[str, Any], *errors: str | None) -> dict[str, Any]:
    return status | {"error": first_error(status.get("error"), *errors)}


async def _ask_target(plan: ResolvedSettings) -> tuple[TargetFacts, Learning]:
    target: TargetFacts = await ServeDiscovery().wait_for("target", "facts")
    return target, await asyncio.to_thread(plan.find_learning, target.model)
