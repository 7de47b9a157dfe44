"""What each kind of replica gives to its node's metrics port. A gateway's /metrics has the same series."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from prometheus_client import Metric

from outrider_learning.deployment.deployment import Deployment
from outrider_learning.errors import LearningError
from outrider_learning.last_error import LastError, first_error
from outrider_services.background import keep_running
from outrider_services.gateway.metrics import exposition, vllm_names
from outrider_services.gateway.metrics.definitions import read_metrics
from outrider_services.gateway.metrics.node_server import serve_replica

if TYPE_CHECKING:
    from outrider_services.gateway.admin.routes import AdminRoutes

ReadStatus = Callable[[], Awaitable[Mapping[str, Any]]]
_REGISTRY_TIMEOUT_S = 3  # less than a scrape waits for a replica


class NodeMetrics:
    """With no port it does nothing. Its errors stop no request, and belong in the replica's status."""

    def __init__(self, host: str, port: int | None, model: str, *, vllm_metrics: bool) -> None:
        self._host, self._port = host, port
        self._model = model
        self._vllm_metrics = vllm_metrics
        self._listening, self._reading = LastError("serving the node's metrics"), LastError("reading the metrics")
        self._task: asyncio.Task[None] | None = None

    @property
    def error(self) -> str | None:
        return first_error(self._listening.message, self._reading.message)

    def serve_model(self, read_status: ReadStatus) -> None:
        """For a target or a draft."""

        async def read() -> bytes:
            return self._render(await read_status())

        self._serve(read)

    def serve_gateway(self, read_status: ReadStatus, collect: Callable[[], list[Metric]], admin: "AdminRoutes") -> None:
        """Every gateway also gives the registry's figures, so that they outlast the trainer and any one gateway."""

        async def read() -> bytes:
            try:
                learning, _ = await asyncio.wait_for(admin.status(), _REGISTRY_TIMEOUT_S)
            except TimeoutError:
                learning = {"enabled": admin.is_on, "error": "the registry does not answer"}
            return self._render(await read_status(), learning, collect())

        self._serve(read)

    def serve_trainer(self, deployment: Deployment) -> None:
        """Every trainer gives the figures of the lease's holder, as /admin/status does. It may be another cluster's."""

        async def read() -> bytes | None:
            with suppress(LearningError, TimeoutError):  # the gateways report a registry that fails
                reading = asyncio.to_thread(lambda: deployment.registry().read())
                if lease := (await asyncio.wait_for(reading, _REGISTRY_TIMEOUT_S)).live_lease:
                    return self._render(lease.trainer)
            return None

        self._serve(read)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _serve(self, read: Callable[[], Awaitable[bytes | None]]) -> None:
        async def read_or_report() -> bytes | None:
            with self._reading.catching():
                return await read()
            return None

        if self._port:
            serve = partial(serve_replica, self._host, self._port, read_or_report)
            self._task = asyncio.create_task(keep_running(serve, self._listening))

    def _render(
        self, entry: Mapping[str, Any], learning: Mapping[str, Any] | None = None, recorded: Iterable[Metric] = ()
    ) -> bytes:
        status = {"model": self._model, "replicas": [entry], "learning": learning}
        families = [*read_metrics(status), *recorded]
        return exposition.render(vllm_names.select(status, families, is_on=self._vllm_metrics, engine=entry["replica"]))
