"""A gateway's targets: it connects to each, and moves the requests of one that dies to another."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import replace

from outrider.errors import first_line
from outrider.outputs import EngineInfo, Output, Resumption
from outrider_learning.last_error import LastError
from outrider_services.background import keep_running
from outrider_services.gateway.errors import ApiError, not_ready
from outrider_services.gateway.targets.connection import ConnectionLost, TargetConnection
from outrider_services.gateway.targets.load_balancer import LoadBalancer
from outrider_services.rpc.discovery import Discovery
from outrider_services.rpc.messages import RequestRejected, Submit
from outrider_services.rpc.socket import Address, BadMessage, Peer
from outrider_services.rpc.timeout import PeerTimeout

logger = logging.getLogger(__name__)

_SEARCH_PERIOD_S, _EAGER_SEARCH_PERIOD_S = 2.0, 0.25
_RECONNECT_S = 15  # to a target that has hung up on us, whatever the time for failover is

# Outputs as they arrive, each with the index of its prompt. Raises ApiError.
Outputs = AsyncIterator[tuple[int, Output]]


class TargetPool:
    def __init__(self, directory: Discovery, failover_seconds: float) -> None:
        self.num_resumed = 0
        self._directory = directory
        self._failover_seconds = failover_seconds
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by replica, from before it is connected
        self._connections: dict[str, TargetConnection] = {}
        self._connected = asyncio.Condition()
        self._router = LoadBalancer()
        self._search_problem, self._link_problem = LastError("looking for targets"), LastError("reading from a target")

    @property
    def error(self) -> str | None:
        return self._search_problem.message or self._link_problem.message

    async def stay_connected(self) -> None:
        """The connections outlast a fault in the search, since they carry the streams."""
        try:
            await keep_running(self._search, self._search_problem)
        finally:
            for task in self._tasks.values():
                task.cancel()

    def require_ready(self) -> EngineInfo:
        for connection in self._open().values():
            return connection.info
        raise not_ready()

    async def wait_until_ready(self, timeout: float) -> bool:
        with suppress(TimeoutError):
            async with PeerTimeout(timeout).waiting(), self._connected:
                await self._connected.wait_for(self._open)
        return bool(self._open())

    async def generate(self, submit: Submit) -> AsyncGenerator[tuple[int, Output], None]:
        """Closing it aborts whatever has not finished."""
        self.require_ready()
        unfinished = {prompt.request_id: index for index, prompt in enumerate(submit.prompts)}
        delivered = [Resumption() for _ in submit.prompts]
        has_lost_one = False
        while True:
            connection = self._choose(submit)
            inbox, submitted = connection.submit(submit), time.monotonic()
            try:
                while unfinished and not isinstance(update := await inbox.get(), ConnectionLost):
                    output, index = _require_output(update, submit), unfinished[update.request_id]
                    delivered[index].token_ids += output.token_ids
                    delivered[index].steps += 1
                    if output.finish_reason:
                        del unfinished[output.request_id]
                    yield index, output
            finally:
                connection.abort(list(unfinished))
            if not isinstance(update, ConnectionLost):
                return
            if submitted < update.pause_ended:  # the fault is ours, and the target is probably well
                seconds = max(self._failover_seconds, _RECONNECT_S)
            elif has_lost_one:  # so that a request which kills its target cannot kill them all
                raise _lost("on a second replica too")
            else:
                seconds, has_lost_one = self._failover_seconds, True
            if not await self.wait_until_ready(seconds):
                raise _lost(f"and no other replica came within {seconds:g} s")
            self.num_resumed += 1
            logger.warning("resuming a request of %s", connection.replica, extra={"prompt_ids": list(unfinished)})
            # New ids, since a draft replica may still hold the old ones.
            unfinished = {f"{request_id}-resumed": index for request_id, index in unfinished.items()}
            prompts = [
                replace(submit.prompts[index], request_id=request_id, resume=delivered[index])
                for request_id, index in unfinished.items()
            ]
            submit = replace(submit, prompts=prompts)

    def _open(self) -> dict[str, TargetConnection]:
        return {replica: connection for replica, connection in self._connections.items() if not connection.is_draining}

    def _choose(self, submit: Submit) -> TargetConnection:
        loads = {replica: connection.load for replica, connection in self._open().items()}
        first = submit.prompts[0]
        return self._connections[self._router.choose(loads, (submit.tenant, first.params.cache_salt), first.token_ids)]

    async def _search(self) -> None:
        while True:
            for address in await self._directory.ask("target", "address", _SEARCH_PERIOD_S):
                if address.replica not in self._tasks:
                    self._tasks[address.replica] = asyncio.create_task(self._follow(address))
            for _ in range(round(_SEARCH_PERIOD_S / _EAGER_SEARCH_PERIOD_S)):
                await asyncio.sleep(_EAGER_SEARCH_PERIOD_S)
                if not self._open():
                    break

    async def _follow(self, address: Address) -> None:
        """The next search starts it again."""
        peer = None
        try:
            peer = await Peer.connect(address)
            async with PeerTimeout(_SEARCH_PERIOD_S).waiting():
                connection = TargetConnection(address.replica, peer, await peer.receive())
            async with self._connected:
                self._connections[address.replica] = connection
                self._connected.notify_all()
            self._link_problem.clear()
            await connection.run()
        except Exception as error:
            logger.warning("lost the target %s: %s", address.replica, first_line(error))
            if isinstance(error, BadMessage) or not isinstance(error, OSError):  # the rest is a target's ordinary end
                self._link_problem.report(error)
        finally:
            self._connections.pop(address.replica, None)
            del self._tasks[address.replica]
            if peer:
                peer.abort()


def _require_output(update: Output | RequestRejected, submit: Submit) -> Output:
    if isinstance(update, RequestRejected):
        raise ApiError(update.status, update.message, update.param, update.code)
    if update.error_param:
        refusal = submit.refuse_grammar(str(update.error))
        raise ApiError(refusal.status, refusal.message, refusal.param, refusal.code)
    if update.finish_reason == "error":
        raise ApiError(500, f"generation failed: {update.error}")
    return update


def _lost(detail: str) -> ApiError:
    return ApiError(503, f"the model stopped during this request, {detail}", code="target_lost")
