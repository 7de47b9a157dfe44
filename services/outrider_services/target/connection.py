"""A gateway's connection to one target: many requests over it."""

import asyncio
from collections.abc import Sequence
from typing import TypeAlias

from outrider.outputs import EngineInfo, Output
from outrider_services.target.link import Abort, Pulse, Refusal, Submit
from outrider_services.wire import Peer

_SILENCE_S = 15  # a node that vanishes closes no socket

Inbox: TypeAlias = asyncio.Queue[Output | Refusal | None]  # None: the target is gone


class Connection:
    def __init__(self, replica: str, peer: Peer, info: EngineInfo) -> None:
        self.replica = replica
        self.info = info
        self._peer = peer
        self._inboxes: dict[str, Inbox] = {}  # of unfinished requests, by id
        self._pulse = Pulse(0, is_draining=False)

    @property
    def load(self) -> int:
        return len(self._inboxes) + self._pulse.other_requests

    @property
    def is_draining(self) -> bool:
        return self._pulse.is_draining

    def submit(self, submit: Submit) -> Inbox:
        inbox: Inbox = asyncio.Queue()
        self._inboxes.update({prompt.request_id: inbox for prompt in submit.prompts})
        self._peer.send(submit)
        return inbox

    def abort(self, request_ids: Sequence[str]) -> None:
        if unfinished := [request_id for request_id in request_ids if self._inboxes.pop(request_id, None)]:
            self._peer.send(Abort(unfinished))

    async def run(self) -> None:
        """Returns once the target has drained. Raises OSError if it is lost."""
        try:
            while self._inboxes or not self.is_draining:
                async with asyncio.timeout(_SILENCE_S):
                    message = await self._peer.receive()
                if isinstance(message, Pulse):
                    self._pulse = message
                else:
                    for update in message:
                        self._route(update)
        finally:
            for inbox in set(self._inboxes.values()):
                inbox.put_nowait(None)
            self._inboxes.clear()

    def _route(self, update: Output | Refusal) -> None:
        if (inbox := self._inboxes.get(update.request_id)) is None:
            return  # its client has left
        inbox.put_nowait(update)
        if isinstance(update, Refusal) or update.finish_reason:
            del self._inboxes[update.request_id]
