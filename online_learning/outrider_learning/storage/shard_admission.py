"""Decides, as a request arrives at a target, whether its hidden states are stored. If not, they are never copied."""

import random
import time
from collections.abc import Callable

_TRICKLE_S = 15.0


class ShardAdmission:
    """Admits `share` of the requests, or one every 15 s while the store is full.

    Those few keep the gate and the rollback check supplied with recent traffic, and in time replace shards that no job
    can use. Writing one also tells the target whether the store has room again.
    """

    def __init__(self, share: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._share = share
        self._clock = clock
        self._is_full = False
        self._last_admitted = clock()

    def note_store(self, is_full: bool) -> None:
        self._is_full = is_full

    def admit(self) -> bool:
        now = self._clock()
        if (self._is_full and now - self._last_admitted < _TRICKLE_S) or random.random() >= self._share:
            return False
        self._last_admitted = now
        return True
