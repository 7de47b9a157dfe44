"""Decides when the trainer may run on a machine that also serves."""

import math
import time
from collections.abc import Callable

_SLICE_S = 0.1
_LONGEST_GAP_S = 1.0
_MEMORY_S = 10.0
_STARVED_BELOW = 0.02


class DutyCycle:
    """Lets the trainer run whenever the server is idle, and for `min_share` of the time that it is busy.

    Busy time earns credit, which is spent in short slices. Each result of `may_run` is assumed to hold until the next
    call, so the duty cycle does not depend on how often it is called.
    """

    def __init__(
        self, is_busy: Callable[[], bool], min_share: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._is_busy = is_busy
        self._min_share = min_share
        self._clock = clock
        self._last_call = clock()
        self._credit = 0.0
        self._is_spending = self._was_busy = False
        self._recently_idle = 1.0
        self.is_paused = False

    def may_start(self) -> bool:
        """Whether a new task could run now. A job that stays queued takes no memory, and will train on fresher data."""
        self.may_run()
        return not self.is_paused and (self._min_share > 0 or not self._was_busy)

    def may_run(self) -> bool:
        if self.is_paused:
            return False
        now, is_busy = self._clock(), self._is_busy()
        elapsed = min(now - self._last_call, _LONGEST_GAP_S)
        if self._was_busy:
            self._credit += elapsed * (self._min_share - self._is_spending)
        self._is_spending = self._min_share >= 1 or self._credit > (0 if self._is_spending else _SLICE_S)
        self._recently_idle += ((not is_busy) - self._recently_idle) * -math.expm1(-elapsed / _MEMORY_S)
        # Idle means idle on two calls in a row, so that training stays out of the gaps between a client's requests.
        is_idle = not (is_busy or self._was_busy)
        self._last_call, self._was_busy = now, is_busy
        return is_idle or self._is_spending

    @property
    def is_starved(self) -> bool:
        return not self._min_share and self._recently_idle < _STARVED_BELOW
