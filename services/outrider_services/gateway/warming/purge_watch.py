"""Ends an upload whose tenant is purged. Targets keep none of its rows anyway; this drops the file and says so."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from outrider_learning.errors import Conflict, Unavailable
from outrider_services.background import until_first_ends
from outrider_services.gateway.admin.state import LearningState

_POLL_S = 0.5
_Result = TypeVar("_Result")


class PurgeWatch:
    def __init__(self, state: LearningState, tenant: str, arrived: float) -> None:
        self._state = state
        self._tenant = tenant
        self._arrived = arrived

    async def check(self) -> None:
        with suppress(Unavailable):
            await self._state.call(self._state.deployment.read)
        if self._state.deployment.record.is_purged(self._tenant, self._arrived):
            raise Conflict(f"the tenant {self._tenant!r} was purged, and this upload with it")

    async def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Returns the work's result. On a purge, it cancels the work and raises Conflict."""
        return await until_first_ends(self._watch(), work)

    async def _watch(self) -> NoReturn:
        while True:
            await self.check()
            await asyncio.sleep(_POLL_S)
