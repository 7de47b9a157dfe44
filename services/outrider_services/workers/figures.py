"""The figures that a model's thread publishes, so that no status, scrape or autoscaler has to wait for a step."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from outrider_learning.last_error import first_error
from outrider_services.workers.model_thread import ModelThread

PERIOD_S = 0.25
_IDLE_WAIT_S = 2.0
_STALLED_AFTER_S = 60


class PublishedFigures:
    """One call of `describe` makes all of the figures, between two steps.

    So they agree with each other, and may show a swap or a purge late but never early.
    """

    def __init__(self, thread: ModelThread, describe: Callable[[], dict[str, Any]]) -> None:
        self._thread = thread
        self._describe = describe
        # The time and the figures. The pair is replaced whole, so that a reader needs no lock.
        self._latest: tuple[float, dict[str, Any] | Exception] = 0.0, RuntimeError("the replica is starting")

    def publish(self) -> None:
        """For the model's thread. An error goes to the readers, and stops no request."""
        try:
            self._latest = time.monotonic(), self._describe()
        except Exception as error:
            self._latest = time.monotonic(), error

    def publish_if_due(self) -> None:
        if time.monotonic() > self._latest[0] + PERIOD_S:
            self.publish()

    async def refresh(self) -> None:
        await asyncio.wrap_future(self._thread.call(self.publish))

    async def read(self, *, is_idle: bool) -> dict[str, Any]:
        """An idle thread publishes nothing by itself, so it is asked to. That holds up no request."""
        self._thread.check_health()
        if is_idle and self._thread.busy_seconds < _IDLE_WAIT_S:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.refresh(), _IDLE_WAIT_S)
        published, figures = self._latest
        if isinstance(figures, Exception):
            raise figures
        is_stalled = (busy_seconds := self._thread.busy_seconds) > _STALLED_AFTER_S
        stall = f"the model's thread has been in one step for {busy_seconds:.0f} s" if is_stalled else None
        return figures | {"age_seconds": time.monotonic() - published, "error": first_error(stall, figures["error"])}
