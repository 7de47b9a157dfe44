"""A gateway's connection to one target: many requests over it."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from outrider.outputs import EngineInfo, Output
from outrider_services.background import until_first_ends
from outrider_services.rpc.messages import BEAT_S, Abort, GatewayHeartbeat, RequestRejected, Submit, TargetHeartbeat
from outrider_services.rpc.socket import Peer

_SILENCE_S = 15  # a node that vanishes closes no socket
_PAUSE_S = 5  # between two of our own beats; a target waits at least twice as long before it hangs up


@dataclass(frozen=True)
class ConnectionLost:
    """The connection has ended."""

    pause_ended: float  # when this gateway woke from a pause that may have made the target hang up, or -inf


Inbox: TypeAlias = asyncio.Queue[Output | RequestRejected | ConnectionLost]


class TargetConnection:
    def __init__(self, replica: str, peer: Peer, info: EngineInfo) -> None:
        self.replica = replica
        self.info = info
        self._peer = peer
        self._inboxes: dict[str, Inbox] = {}  # of unfinished requests, by id
        self._pulse = TargetHeartbeat(0, is_draining=False)
        self._silent_seconds = 0.0
        self._last_beat, self._pause_ended = time.monotonic(), -math.inf

    @property
    def load(self) -> int:
        return len(self._inboxes) + self._pulse.other_requests

    @property
    def is_draining(self) -> bool:
        return self._pulse.is_draining

    def submit(self, submit: Submit) -> Inbox:
        self._peer.send(submit)
        inbox: Inbox = asyncio.Queue()
        self._inboxes.update({prompt.request_id: inbox for prompt in submit.prompts})
        return inbox

    def abort(self, request_ids: Sequence[str]) -> None:
        if unfinished := [request_id for request_id in request_ids if self._inboxes.pop(request_id, None)]:
            self._peer.send(Abort(unfinished))

    async def run(self) -> None:
        """Returns once the target has drained. Raises OSError if it is lost."""
        try:
            await until_first_ends(self._read(), self._keep_beating())
        finally:
            self._note_beat()
            is_recent = self._last_beat - self._pause_ended < _SILENCE_S
            for inbox in set(self._inboxes.values()):
                inbox.put_nowait(ConnectionLost(self._pause_ended if is_recent else -math.inf))
            self._inboxes.clear()

    async def _read(self) -> None:
        while self._inboxes or not self.is_draining:
            message = await self._peer.receive()
            self._silent_seconds = 0
            if isinstance(message, TargetHeartbeat):
                self._pulse = message
            else:
                for update in message:
                    self._route(update)

    async def _keep_beating(self) -> None:
        while self._silent_seconds <= _SILENCE_S:
            self._peer.send(GatewayHeartbeat())
            await asyncio.sleep(BEAT_S)
            self._silent_seconds += BEAT_S
            self._note_beat()
        raise TimeoutError(f"it was silent for {_SILENCE_S} s")

    def _note_beat(self) -> None:
        previous, self._last_beat = self._last_beat, time.monotonic()
        if self._last_beat - previous > _PAUSE_S:
            self._pause_ended = self._last_beat

    def _route(self, update: Output | RequestRejected) -> None:
        if (inbox := self._inboxes.get(update.request_id)) is None:
            return  # its client has left
        inbox.put_nowait(update)
        if isinstance(update, RequestRejected) or update.finish_reason:
            del self._inboxes[update.request_id]
