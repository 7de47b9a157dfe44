"""Decides when the trainer may run on a machine that also serves."""

import math
import time
from collections.abc import Callable

from outrider_learning.config import DEFAULT_BUSY_SHARE, Training
from outrider_learning.registry.state import State

_SLICE_S = 0.1
_LONGEST_GAP_S = 1.0
_MEMORY_S = 10.0
_STARVED_BELOW = 0.02
_MAX_HALVINGS = 3  # a job holds its memory until it ends, so it must not be slowed without limit
_URGENT = ("manual", "drift")


def choose_share(training: Training, state: State) -> float:
    """Returns the share of busy time for the running task. An operator's share is fixed.

    The default is halved for each job in a row that gained nothing for the running job's lineage. Other tasks, such as
    a rollback check, get all of it. So does a job while an urgent one waits for it.
    """
    if training.busy_share is not None:
        return training.busy_share
    running = next((job for job in state.jobs if job.state == "running"), None)
    if running is None or any(job.trigger in _URGENT and not job.is_over for job in state.jobs):
        return DEFAULT_BUSY_SHARE
    num_unpromoted = 0
    for job in state.jobs:
        if job.lineage == running.lineage and job.is_over:
            if job.state == "promoted" or job.trigger in _URGENT:
                num_unpromoted = 0
            num_unpromoted += job.state in ("rejected", "failed")
    return DEFAULT_BUSY_SHARE / (1 << min(num_unpromoted, _MAX_HALVINGS))


class DutyCycle:
    """Lets the trainer run whenever the server is idle, and for at most `share` of the time that it is busy.

    Busy time earns credit, which is spent in short slices. It earns none while the server has lately been idle for
    more than `share` of its time, so the requests of a lightly loaded server never meet a slice.
    """

    def __init__(self, is_busy: Callable[[], bool], clock: Callable[[], float] = time.monotonic) -> None:
        self._is_busy = is_busy
        self._clock = clock
        self._last_call = clock()
        self._credit = 0.0
        self._is_spending = self._was_busy = False
        self._recently_idle = 1.0
        self.share = 0.0
        self.is_paused = False

    def may_start(self) -> bool:
        """Whether a new task could run now. A job that stays queued takes no memory, and will train on fresher data."""
        self.may_run(0.0)
        return not self.is_paused and (self.share > 0 or not self._was_busy)

    def may_run(self, ran_s: float) -> bool:
        """`ran_s` is how long the worker has really run since the last call, so that a late poll is paid for."""
        now, is_busy = self._clock(), self._is_busy()
        elapsed = min(now - self._last_call, _LONGEST_GAP_S)  # nothing is known of a longer gap
        # Idle means idle on two calls in a row, so that training stays out of the gaps between a client's requests.
        is_idle = not (is_busy or self._was_busy)
        self._recently_idle += (is_idle - self._recently_idle) * -math.expm1(-elapsed / _MEMORY_S)
        is_short_of_idle = self._recently_idle < self.share
        # An interval that was busy at only one end is charged in full, and earns nothing.
        if is_busy and self._was_busy:
            self._credit += elapsed * self.share
        if not is_idle:
            self._credit -= ran_s
        elif self._credit < 0:  # or the delays in giving way to light traffic would add up without limit
            self._credit = min(0.0, self._credit + elapsed * self.share)
        self._credit = min(self._credit, 2 * _SLICE_S if is_short_of_idle else 0.0)
        # A slice ends once the credit would not cover another interval like the last.
        self._is_spending = self._credit > (ran_s if self._is_spending else _SLICE_S)
        self._last_call, self._was_busy = now, is_busy
        return not self.is_paused and (is_idle or self._is_spending or self.share >= 1)

    @property
    def is_starved(self) -> bool:
        return not self.share and self._recently_idle < _STARVED_BELOW
