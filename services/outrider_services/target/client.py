"""The gateway's end of the link: many requests over one connection."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from outrider.outputs import EngineInfo, Output
from outrider_services.access import Tenant
from outrider_services.errors import ApiError, not_ready
from outrider_services.target.link import Abort, Command, Prompt, Refusal, Submit, TargetLink

logger = logging.getLogger(__name__)

_RECONNECT_DELAY_S = 0.5
_STATUS_TIMEOUT_S = 30

# Outputs as they arrive, each with the index of its prompt. Raises ApiError.
Outputs = AsyncIterator[tuple[int, Output]]
_Inbox = asyncio.Queue[Output | Refusal]


class TargetClient:
    def __init__(self, link: TargetLink) -> None:
        self._link = link
        self._info: EngineInfo | None = None  # set while connected
        self._inboxes: dict[str, _Inbox] = {}  # of unfinished requests, by id
        self._commands: asyncio.Queue[Command] = asyncio.Queue()

    async def stay_connected(self) -> None:
        while True:
            connection = uuid.uuid4().hex
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._receive_updates(connection))
                    tasks.create_task(self._send_commands(connection))
            except Exception:
                logger.exception("lost the connection to the target")
            await asyncio.sleep(_RECONNECT_DELAY_S)

    def require_ready(self) -> EngineInfo:
        if self._info is None:
            raise not_ready()
        return self._info

    async def replicas(self) -> list[dict[str, Any]]:
        """The status of each target that answers."""
        if self._info is None:
            return []
        try:
            return [await asyncio.wait_for(self._link.status(), _STATUS_TIMEOUT_S)]
        except Exception:
            logger.exception("the target gave no status")
            return []

    @contextmanager
    def generate(self, prompts: Sequence[Prompt], tenant: Tenant) -> Iterator[Outputs]:
        """Leaving the block aborts whatever has not finished."""
        self.require_ready()
        request_ids = [prompt.request_id for prompt in prompts]
        inbox: _Inbox = asyncio.Queue()
        self._inboxes.update(dict.fromkeys(request_ids, inbox))
        self._commands.put_nowait(Submit(prompts, tenant.name, tenant.is_logged))
        try:
            yield _read_outputs(inbox, request_ids)
        finally:
            if unfinished := [request_id for request_id in request_ids if self._inboxes.pop(request_id, None)]:
                self._commands.put_nowait(Abort(unfinished))

    async def _send_commands(self, connection: str) -> None:
        # One call at a time, so that an Abort cannot overtake its Submit.
        while True:
            commands = [await self._commands.get()]
            while not self._commands.empty():
                commands.append(self._commands.get_nowait())
            await self._link.send(connection, commands)

    async def _receive_updates(self, connection: str) -> None:
        try:
            async for message in self._link.listen(connection):
                if isinstance(message, EngineInfo):
                    self._info = message
                else:
                    for update in message:
                        self._route(update)
            raise ConnectionError("the target closed the connection")
        finally:
            self._info = None
            self._commands = asyncio.Queue()
            for request_id in list(self._inboxes):
                self._route(Refusal(request_id, 503, "the model stopped during this request", code="target_lost"))

    def _route(self, update: Output | Refusal) -> None:
        if (inbox := self._inboxes.get(update.request_id)) is None:
            return  # its client has left
        inbox.put_nowait(update)
        if isinstance(update, Refusal) or update.finish_reason:
            del self._inboxes[update.request_id]


async def _read_outputs(inbox: _Inbox, request_ids: Sequence[str]) -> Outputs:
    unfinished = {request_id: index for index, request_id in enumerate(request_ids)}
    while unfinished:
        update = await inbox.get()
        if isinstance(update, Refusal):
            raise ApiError(update.status, update.message, update.param, update.code)
        if update.finish_reason == "error":
            raise ApiError(500, f"generation failed: {update.error}")
        yield unfinished[update.request_id], update
        if update.finish_reason:
            del unfinished[update.request_id]
