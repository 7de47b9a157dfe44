"""When the trainer may run on a machine that also serves."""

import math
import threading
import time
from collections.abc import Callable

_PERIOD_S = 1.0
_MEMORY_S = 10.0
_STARVED_BELOW = 0.02


class Share:
    """Idle time is the trainer's. Of busy time, it gets the first `min_share` of every second."""

    def __init__(
        self, is_busy: Callable[[], bool], min_share: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._is_busy = is_busy
        self._min_share = min_share
        self._clock = clock
        self._lock = threading.Lock()
        self._asked = clock()
        self.recent = 1.0  # how much of the last ten seconds or so it was allowed, when it asked
        self.is_paused = False

    def may_start(self) -> bool:
        """A job that waits takes no memory, and will train on fresher data."""
        return self.may_run() or (self._min_share > 0 and not self.is_paused)

    def may_run(self) -> bool:
        if self.is_paused:
            return False
        with self._lock:
            now = self._clock()
            allowed = now % _PERIOD_S < self._min_share * _PERIOD_S or not self._is_busy()
            self.recent += (allowed - self.recent) * -math.expm1(-min(now - self._asked, _PERIOD_S) / _MEMORY_S)
            self._asked = now
        return allowed

    @property
    def is_starved(self) -> bool:
        return not self._min_share and self.recent < _STARVED_BELOW
