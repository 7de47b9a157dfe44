"""The Ray Serve applications: a Gateway in front of a Target, and a Trainer that serving never waits for.

Every Serve process imports this module, so whatever pulls in torch or transformers is imported by the replica alone.
"""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from outrider.outputs import EngineInfo
from outrider_cluster.events import StartupEvents
from outrider_cluster.plan import Plan
from outrider_learning.config import Storage, Training
from outrider_learning.replica import TargetLearning
from outrider_services.target.host import EngineHost
from outrider_services.target.link import Command, Updates

if TYPE_CHECKING:
    from outrider.engine import Engine


class Target:
    async def __init__(self, plan: Plan, events: StartupEvents) -> None:  # type: ignore[misc]
        def build_engine() -> "Engine":
            from outrider.engine import Engine

            def report_progress(label: str, fraction: float) -> None:
                events.report("progress", label=label, fraction=fraction)

            return Engine(plan.target, plan.draft, on_progress=report_progress, **plan.engine_options)

        learning = TargetLearning(plan.storage, plan.draft, logs=plan.training is not None)
        self._host = EngineHost(build_engine, learning, _identity())
        with events.reporting_errors("the target"):
            await self._host.start()
        events.report("loaded", info=asdict(self._host.info))

    async def check_health(self) -> None:
        self._host.check_health()

    async def listen(self, connection: str) -> AsyncIterator[EngineInfo | Updates]:
        async for message in self._host.listen(connection):
            yield message

    async def send(self, connection: str, commands: Sequence[Command]) -> None:
        await self._host.send(connection, commands)

    async def status(self) -> dict[str, Any]:
        return await self._host.status()


class _HandleLink:
    """A TargetLink over a Serve handle."""

    def __init__(self, target: DeploymentHandle[Any]) -> None:
        self._target: Any = target

    async def listen(self, connection: str) -> AsyncIterator[EngineInfo | Updates]:
        # gRPC costs less per message than an actor's stream, and ends the call if this gateway dies.
        # Commands stay on actor calls, because a replica takes at most 4 MiB over gRPC.
        messages = self._target.options(stream=True, _by_reference=False).listen.remote(connection)
        try:
            async for message in messages:
                yield message
        finally:
            messages.cancel()

    async def send(self, connection: str, commands: Sequence[Command]) -> None:
        await self._target.send.remote(connection, commands)

    async def status(self) -> dict[str, Any]:
        return dict(await self._target.status.remote())


class Gateway:
    def __init__(self, plan: Plan, events: StartupEvents, target: DeploymentHandle[Any]) -> None:
        self._plan = plan
        self._events = events
        self._link = _HandleLink(target)

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        with self._events.reporting_errors("the gateway"):
            return await asyncio.to_thread(self._create_app, _identity())

    def _create_app(self, identity: dict[str, Any]) -> ASGIApp:
        # transformers imports torch wherever it can: 4 s and 500 MB that a tokenizer has no use for.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        from outrider.tokenizer import Tokenizer
        from outrider_services.admin.routes import LearningRoutes
        from outrider_services.app import create_app

        plan = self._plan
        return create_app(
            self._link,
            Tokenizer(plan.target),
            model=plan.model_name,
            access=plan.access,
            learning=LearningRoutes(plan.storage, plan.draft, plan.access, learn=plan.engine_options["learn"]),
            max_requests=plan.max_requests,
            identity=identity,
        )


class Trainer:
    def __init__(self, storage: Storage, training: Training) -> None:
        from outrider_learning.trainer.supervisor import Supervisor

        self._stopping = threading.Event()
        supervisor = Supervisor(storage, training, _identity())
        self._thread = threading.Thread(target=supervisor.run, args=[self._stopping], name="trainer", daemon=True)
        self._thread.start()

    async def check_health(self) -> None:
        if not self._thread.is_alive():
            raise RuntimeError("the trainer's thread has stopped")

    def __del__(self) -> None:
        self._stopping.set()


def build_application(plan: Plan, events: StartupEvents, logs: Path) -> serve.Application:
    options: dict[str, Any] = _common_options(logs) | {
        # The gateway bounds the load itself. A bound here would queue health checks and 429s behind streams.
        "max_ongoing_requests": 1_000_000,
        "max_constructor_retry_count": 1,
    }
    target = serve.deployment(Target, **options).bind(plan, events)
    gateway: serve.Application = serve.deployment(serve.ingress()(Gateway), **options).bind(plan, events, target)
    return gateway


def build_trainer(storage: Storage, training: Training, logs: Path) -> serve.Application:
    trainer: serve.Application = serve.deployment(Trainer, **_common_options(logs)).bind(storage, training)
    return trainer


def _common_options(logs: Path) -> dict[str, Any]:
    return {
        "health_check_period_s": 5,
        "graceful_shutdown_timeout_s": 1,  # a gateway's `listen` call never ends by itself
        "logging_config": {"enable_access_log": False, "logs_dir": str(logs)},
        # A replica that reserves no GPU sees all of the machine's, and the engine counts its own threads.
        "ray_actor_options": {"num_cpus": 0},
    }


def _identity() -> dict[str, Any]:
    return {"pid": os.getpid(), "node": ray.get_runtime_context().get_node_id()}
