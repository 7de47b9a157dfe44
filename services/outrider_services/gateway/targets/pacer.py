"""Spaces out the chunks of a gateway that has more of them than it has time for.

Serve gives no back-pressure, and a chunk costs its proxy more than it costs the gateway. A gateway that sent all that
it could would fill the proxy's queue without ever noticing. So it is busy for only a share of the time, and beyond
that share the outputs wait and are merged.
"""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

_BUSY_SHARE = 0.5
_CREDIT_S = 0.1  # so that a burst of work, such as one large request, holds nothing back
_MAX_HOLD_PER_STREAM_S = 0.0003  # a few streams are never what keeps a gateway busy
_SCHEDULER_STATS = Path("/proc/thread-self/schedstat")


def busy_seconds() -> float:
    """How long this thread has run, or waited for a core. Where it has to wait, the proxy on its node does too."""
    try:
        waited_ns = int(_SCHEDULER_STATS.read_bytes().split()[1])
    except OSError:
        waited_ns = 0
    return time.thread_time() + waited_ns / 1e9


class Pacer:
    def __init__(
        self, clock: Callable[[], float] = time.monotonic, busy_clock: Callable[[], float] = busy_seconds
    ) -> None:
        """Use it on the event loop's thread, whose time it measures."""
        self._clock, self._busy_clock = clock, busy_clock
        self._paid_until = clock() - _CREDIT_S  # when the work so far will have been within the share
        self._busy_seconds = busy_clock()
        self._held: dict[asyncio.Event, None] = {}  # in order, so that each stream keeps its place in the round
        self._is_holding = False

    def hold(self, event: asyncio.Event) -> None:
        """The event will be set after the next call of `release`."""
        self._held[event] = None

    def release(self) -> None:
        """Sets the held events: at once, unless the gateway is over its share."""
        if self._is_holding or not self._held:
            return
        if (seconds := self._seconds_to_hold()) > 0:
            self._is_holding = True
            asyncio.get_running_loop().call_later(seconds, self._set_held)
        else:
            self._set_held()

    def _seconds_to_hold(self) -> float:
        now, before, self._busy_seconds = self._clock(), self._busy_seconds, self._busy_clock()
        owed = self._paid_until + (self._busy_seconds - before) / _BUSY_SHARE - now
        owed = min(max(owed, -_CREDIT_S), _MAX_HOLD_PER_STREAM_S * len(self._held))
        self._paid_until = now + owed
        return owed

    def _set_held(self) -> None:
        self._is_holding = False
        for event in self._held:
            event.set()
        self._held.clear()
