"""A trainer's answers to the targets that ask for the replies in its replay buffer."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from outrider_learning.deployment.deployment import Deployment
from outrider_learning.storage.replay_feed import Cursor, ReplyBatch, read_replies

_TIMEOUT_S = 20  # less than a target waits
_MIN_TURN_S = 0.05
_READING_SHARE = 0.5  # of the thread's time
_CONSENT_LIFETIME_S = 1.0


class ReplySource:
    """It reads on one thread, so that many targets that start together cannot starve the trainer's own work.

    Each answer gives its target the next free turn to ask again, so the work has a bound for any number of targets.
    """

    def __init__(
        self,
        deployment: Deployment,
        ask_consent: Callable[[], frozenset[str]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._deployment, self._ask_consent, self._clock = deployment, ask_consent, clock
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="replies")
        self._last_turn = -math.inf
        self._consenting, self._consent_asked = frozenset[str](), -math.inf

    async def replies(self, fingerprint: str, cursor: Cursor) -> ReplyBatch:
        reading = self._thread.submit(self._read, fingerprint, cursor)
        try:
            batch, seconds = await asyncio.wait_for(asyncio.wrap_future(reading), _TIMEOUT_S)
        except TimeoutError:
            error = f"the trainer could not read its replay buffer within {_TIMEOUT_S} s"
            batch, seconds = ReplyBatch(Cursor(), error=error), 0
        now = self._clock()
        self._last_turn = max(self._last_turn, now) + max(_MIN_TURN_S, seconds / _READING_SHARE)
        return replace(batch, wait_seconds=self._last_turn - now)

    def _read(self, fingerprint: str, cursor: Cursor) -> tuple[ReplyBatch, float]:
        """Returns the CPU time too. A wait for a gateway or a disk that hangs must not put off the turns."""
        storage, is_purged, started = self._deployment.storage, self._deployment.record.is_purged, time.thread_time()
        batch = read_replies(storage, is_purged, self._read_consent, fingerprint, cursor)
        return batch, time.thread_time() - started

    def _read_consent(self) -> frozenset[str]:
        """Asking takes a call to every gateway, so the targets that come within a second share one answer."""
        if (now := self._clock()) > self._consent_asked + _CONSENT_LIFETIME_S:
            self._consenting, self._consent_asked = self._ask_consent(), now
        return self._consenting
