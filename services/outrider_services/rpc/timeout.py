"""A timeout for waiting on another process, which does not count the time that this one was stopped or starved."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICK_S = 1.0  # the most that one pause of this process is counted as


class PeerTimeout:
    """Several waits may share one, and then they share its seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds_left = seconds

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, it raises TimeoutError."""
        loop = asyncio.get_running_loop()
        last = loop.time()
        timer: asyncio.TimerHandle

        def charge() -> None:
            nonlocal last
            now = loop.time()
            self._seconds_left -= min(now - last, _TICK_S)
            last = now

        def tick() -> None:
            nonlocal timer
            charge()
            if self._seconds_left > 0:
                timer = loop.call_later(min(self._seconds_left, _TICK_S), tick)
            else:
                timeout.reschedule(loop.time())

        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(min(self._seconds_left, _TICK_S), tick)
            try:
                yield
            finally:
                timer.cancel()
                charge()
