"""/admin/purge, which erases a tenant's data, and /admin/forget, which gives up a store that a purge cannot reach."""

import asyncio
import time
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request

from outrider_learning.errors import Unavailable
from outrider_learning.purge.purge import UNFINISHED, Purged, purge
from outrider_services.gateway.admin.schemas import (
    ForgetBody,
    PurgeBody,
)
from outrider_services.gateway.admin.state import LearningState
from outrider_services.gateway.auth import Access
from outrider_services.gateway.http.request_body import read_body
from outrider_services.rpc.discovery import Discovery

_TIMEOUT_S = 60
_POLL_S = 0.2


class PurgeRoutes:
    def __init__(self, state: LearningState, access: Access, discovery: Discovery) -> None:
        self._state = state
        self._access = access
        self._discovery = discovery

    def add_to(self, router: APIRouter) -> None:
        router.post("/purge")(self._purge)
        router.post("/forget")(self._forget)

    async def _purge(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, PurgeBody.parse)
        result = await self._state.call(lambda: purge(self._state.deployment, body.tenant, self._access.names))
        has_trainer = await self._wait_for_replicas(result)
        if self._state.deployment.record.topics and not has_trainer:
            result.remains.append("the replay buffer of a trainer on another machine, until that trainer runs again")
        return asdict(result)

    async def _forget(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, ForgetBody.parse)
        await self._state.call(lambda: self._state.deployment.forget(body.store))
        return {"stores": sorted(self._state.deployment.record.markers)}

    async def _wait_for_replicas(self, purged: Purged) -> bool:
        """Waits until each replica has purged its memory and its own disk. Returns whether a trainer was among them."""
        deadline = time.monotonic() + _TIMEOUT_S
        while True:
            asking = (self._discovery.ask(role, "status", _TIMEOUT_S / 2) for role in ("target", "draft"))
            replicas = [entry for entries in await asyncio.gather(*asking) for entry in entries]
            if lease := (await self._state.read()).live_lease:
                replicas.append(lease.trainer)
            late = [
                entry for entry in replicas if entry.get("finished_purges", {}).get(purged.tenant, 0) < purged.until
            ]
            if not late:
                return lease is not None
            if time.monotonic() > deadline:
                causes = (
                    f"a {entry['role']} has not erased its part ({entry.get('error') or 'no error'})" for entry in late
                )
                raise Unavailable(UNFINISHED + "; ".join(dict.fromkeys(causes)))
            await asyncio.sleep(_POLL_S)
