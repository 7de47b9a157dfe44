"""The Trainer deployment: runs the supervisor, which starts a worker process for each training job."""

import asyncio
import threading
from dataclasses import replace
from functools import partial

from outrider_cluster.config.resolved import ResolvedSettings
from outrider_cluster.deployments import replica
from outrider_cluster.deployments.discovery import TRAINING, ServeDiscovery
from outrider_cluster.deployments.target_facts import ask_target
from outrider_learning.errors import Unavailable

_CONSENT_TIMEOUT_S = 3


class Trainer:
    async def __init__(self, plan: ResolvedSettings) -> None:  # type: ignore[misc]
        from outrider_learning.supervisor.supervisor import Supervisor

        self._stopping = threading.Event()
        identity = replica.enter(TRAINING, plan.settings.state_dir)
        target, found = await ask_target(plan)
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
