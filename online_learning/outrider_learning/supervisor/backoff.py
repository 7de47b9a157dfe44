"""Delays a job that found a disk full or the checkpoint store absent."""

import time

from outrider_learning.tasks import Progress

_FIRST_DELAY_S, _MAX_DELAY_S = 5.0, 600.0


class StorageBackoff:
    """Doubles the delay after each such failure."""

    def __init__(self) -> None:
        self.error: str | None = None
        self.delay_s = self._retry_at = 0.0

    @property
    def is_over(self) -> bool:
        return time.monotonic() > self._retry_at

    def extend(self, result: Progress) -> None:
        awaited = "disk space" if result.lacked_room else "a store"
        self.error = f"a job waits for {awaited}: {result.error}"
        self.delay_s = min(max(2 * self.delay_s, _FIRST_DELAY_S), _MAX_DELAY_S)
        self._retry_at = time.monotonic() + self.delay_s

    def reset(self) -> None:
        self.error, self.delay_s, self._retry_at = None, 0.0, 0.0
