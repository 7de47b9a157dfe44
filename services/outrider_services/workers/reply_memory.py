"""Keeps a target's memory of replies up to date: it loads those that are logged, and drops those that expire."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from outrider_learning.last_error import LastError
from outrider_learning.serving.hooks import TargetLearning
from outrider_learning.serving.shared_replies import SharedReplies
from outrider_services.background import keep_running, until_first_ends
from outrider_services.rpc.discovery import Discovery
from outrider_services.workers.model_thread import ModelThread

if TYPE_CHECKING:
    from outrider.engine import Engine

_POLL_S = 2.0
_ANSWER_TIMEOUT_S = 30
_BUSY_TOKENS_PER_S = 10_000  # that are indexed while requests run
_EXPIRY_PERIOD_S = 60


class ReplyMemoryUpdater:
    """It waits for the trainer on the event loop. The engine's thread only ever gets replies that have arrived."""

    def __init__(self, engine: "Engine", thread: ModelThread, learning: TargetLearning, discovery: Discovery) -> None:
        self._engine, self._thread, self._learning, self._discovery = engine, thread, learning, discovery

    async def run(self) -> None:
        loops = [keep_running(self._expire, LastError("expiring remembered replies"))]
        if shared := self._learning.shared_replies:
            loops.append(keep_running(partial(self._follow, shared), shared.last_error))
        await until_first_ends(*loops)

    async def _follow(self, shared: SharedReplies) -> None:
        while True:
            next_turn = await self._load_batch(shared)
            await asyncio.sleep(max(_POLL_S, next_turn - time.monotonic()))

    async def _load_batch(self, shared: SharedReplies) -> float:
        """Returns when the trainers may be asked again.

        Nothing may refer to the batch afterwards, since a purge reaches only the engine's copy.
        """
        fingerprint = self._learning.deployment.storage.target_fingerprint
        answers = await self._discovery.ask("trainer", "replies", _ANSWER_TIMEOUT_S, fingerprint, shared.cursor)
        next_turn = time.monotonic() + max((answer.wait_seconds for answer in answers), default=0)
        if batch := shared.choose(answers):
            for piece in shared.split_new(batch.replies):
                await self._between_steps(partial(shared.add, self._engine, piece))
                if self._engine.has_work:
                    await asyncio.sleep(sum(reply.weight for reply in piece) / _BUSY_TOKENS_PER_S)
            shared.cursor = batch.cursor
        return next_turn

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRY_PERIOD_S)
            oldest = time.time() - self._learning.deployment.storage.retention_seconds
            await self._between_steps(partial(self._engine.expire_replies, oldest))

    async def _between_steps(self, call: Callable[[], None]) -> None:
        await asyncio.wrap_future(self._thread.call(call))
