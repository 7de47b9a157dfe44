"""A trainer's answers to the targets that ask for the replies in its replay buffer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from outrider_learning.deployment.deployment import Deployment
from outrider_learning.storage.replay_feed import Cursor, ReplyBatch, read_replies

_TIMEOUT_S = 20  # less than a target waits


class ReplySource:
    """It reads on one thread, so that many targets that start together cannot starve the trainer's own work."""

    def __init__(self, deployment: Deployment, ask_consent: Callable[[], frozenset[str]]) -> None:
        self._deployment, self._ask_consent = deployment, ask_consent
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="replies")

    async def replies(self, fingerprint: str, cursor: Cursor) -> ReplyBatch:
        storage, is_purged = self._deployment.storage, self._deployment.record.is_purged
        reading = self._thread.submit(read_replies, storage, is_purged, self._ask_consent, fingerprint, cursor)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(reading), _TIMEOUT_S)
        except TimeoutError:
            return ReplyBatch(Cursor(), error=f"the trainer could not read its replay buffer within {_TIMEOUT_S} s")
