"""A gateway's targets: it connects to each, and moves the requests of one that dies to another."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import closing, suppress
from dataclasses import replace

from outrider.errors import first_line
from outrider.outputs import EngineInfo, Output, Resumption
from outrider_services.directory import Directory
from outrider_services.errors import ApiError, not_ready
from outrider_services.target.connection import Connection
from outrider_services.target.link import Refusal, Submit
from outrider_services.target.routing import Router
from outrider_services.wire import Address, Peer

logger = logging.getLogger(__name__)

_SEARCH_PERIOD_S, _EAGER_SEARCH_PERIOD_S = 2.0, 0.25

# Outputs as they arrive, each with the index of its prompt. Raises ApiError.
Outputs = AsyncIterator[tuple[int, Output]]


class TargetPool:
    def __init__(self, directory: Directory, failover_seconds: float) -> None:
        self.num_resumed = 0
        self._directory = directory
        self._failover_seconds = failover_seconds
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by replica, from before it is connected
        self._connections: dict[str, Connection] = {}
        self._connected = asyncio.Condition()
        self._router = Router()

    async def stay_connected(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for address in await self._directory.ask("target", "address", _SEARCH_PERIOD_S):
                    if address.replica not in self._tasks:
                        self._tasks[address.replica] = tasks.create_task(self._follow(address))
                await asyncio.sleep(_SEARCH_PERIOD_S if self._open() else _EAGER_SEARCH_PERIOD_S)

    def require_ready(self) -> EngineInfo:
        for connection in self._open().values():
            return connection.info
        raise not_ready()

    async def wait_until_ready(self, timeout: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._connected:
                await self._connected.wait_for(self._open)
        return bool(self._open())

    async def generate(self, submit: Submit) -> AsyncGenerator[tuple[int, Output], None]:
        """Closing it aborts whatever has not finished."""
        self.require_ready()
        unfinished = {prompt.request_id: index for index, prompt in enumerate(submit.prompts)}
        delivered = [Resumption() for _ in submit.prompts]
        # One retry only, so that a request which kills its target cannot kill them all.
        for is_retry in (False, True):
            connection = self._choose(submit)
            inbox = connection.submit(submit)
            try:
                while unfinished and (update := await inbox.get()):
                    output, index = _require_output(update, submit), unfinished[update.request_id]
                    delivered[index].token_ids += output.token_ids
                    delivered[index].steps += 1
                    if output.finish_reason:
                        del unfinished[output.request_id]
                    yield index, output
            finally:
                connection.abort(list(unfinished))
            if not unfinished:
                return
            if is_retry:
                raise _lost("on a second replica too")
            if not await self.wait_until_ready(self._failover_seconds):
                raise _lost(f"and no other replica came within {self._failover_seconds:g} s")
            self.num_resumed += 1
            logger.warning("resuming a request of %s", connection.replica, extra={"prompt_ids": list(unfinished)})
            # New ids, since a draft replica may still hold the old ones.
            unfinished = {f"{request_id}-resumed": index for request_id, index in unfinished.items()}
            prompts = [
                replace(submit.prompts[index], request_id=request_id, resume=delivered[index])
                for request_id, index in unfinished.items()
            ]
            submit = replace(submit, prompts=prompts)

    def _open(self) -> dict[str, Connection]:
        return {replica: connection for replica, connection in self._connections.items() if not connection.is_draining}

    def _choose(self, submit: Submit) -> Connection:
        loads = {replica: connection.load for replica, connection in self._open().items()}
        first = submit.prompts[0]
        return self._connections[self._router.choose(loads, (submit.tenant, first.params.cache_salt), first.token_ids)]

    async def _follow(self, address: Address) -> None:
        try:
            with closing(await Peer.connect(address)) as peer:
                info = await asyncio.wait_for(peer.receive(), _SEARCH_PERIOD_S)
                connection = Connection(address.replica, peer, info)
                async with self._connected:
                    self._connections[address.replica] = connection
                    self._connected.notify_all()
                await connection.run()
        except Exception as error:
            message = "lost the target %s: %s"
            logger.warning(message, address.replica, first_line(error), exc_info=not isinstance(error, OSError))
        finally:
            self._connections.pop(address.replica, None)
            del self._tasks[address.replica]


def _require_output(update: Output | Refusal, submit: Submit) -> Output:
    if isinstance(update, Refusal):
        raise ApiError(update.status, update.message, update.param, update.code)
    if update.error_param:
        refusal = submit.refuse_grammar(str(update.error))
        raise ApiError(refusal.status, refusal.message, refusal.param, refusal.code)
    if update.finish_reason == "error":
        raise ApiError(500, f"generation failed: {update.error}")
    return update


def _lost(detail: str) -> ApiError:
    return ApiError(503, f"the model stopped during this request, {detail}", code="target_lost")
