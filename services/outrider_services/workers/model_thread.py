"""The one thread that may touch a model, and the way to run a call on it."""

import asyncio
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from outrider.errors import first_line

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_HUNG_AFTER_S = 300  # far beyond any step
# Each torch call gives up the GIL. To get it back from a busy thread takes this long, which by default is 5 ms.
_SWITCH_INTERVAL_S = 0.0002


class ModelThread:
    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # so that no call is accepted after the last ones were failed
        self._pending: set[Future[Any]] = set()
        self._stop_reason: str | None = None
        self._busy_since: float | None = None

    async def start(self, load: Callable[[], None], work: Callable[[], None], on_end: Callable[[], None]) -> None:
        """Returns after `load`, or raises what it raised. `work` should then loop on `run_job`."""
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        loop = asyncio.get_running_loop()
        loaded: Future[None] = Future()

        def run() -> None:
            _resolve(loaded, load)
            try:
                loaded.result()
                work()
            except BaseException as error:
                self._finish(f": {first_line(error)}")
                logger.exception("the %s failed", self._name)
            else:
                self._finish("")
            finally:
                if not loop.is_closed():
                    loop.call_soon_threadsafe(on_end)

        self._thread = threading.Thread(target=run, name=self._name, daemon=True)
        self._thread.start()
        await asyncio.wrap_future(loaded)

    async def stop(self) -> None:
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)

    @property
    def busy_seconds(self) -> float:
        """How long the present job or step has taken, or 0 if there is none."""
        return time.monotonic() - since if (since := self._busy_since) else 0.0

    def check_health(self) -> None:
        if self._stop_reason:
            raise RuntimeError(self._stop_reason)
        if self.busy_seconds > _HUNG_AFTER_S:
            raise RuntimeError(f"the {self._name}'s thread has hung")

    def post(self, job: Callable[[], object]) -> None:
        """Queues a job that nobody waits for. An error in it ends the thread, and so fails the health check."""
        self._jobs.put(job)

    def call(self, call: Callable[[], Result]) -> Future[Result]:
        """Queues a call, whose error goes to the caller alone. It fails with RuntimeError if the thread ends first."""
        result: Future[Result] = Future()

        def job() -> None:
            self._pending.discard(result)
            _resolve(result, call)

        with self._lock:
            if self._stop_reason:
                result.set_exception(RuntimeError(self._stop_reason))
            else:
                self._pending.add(result)
                self.post(job)
        return result

    def has_jobs(self) -> bool:
        return not self._jobs.empty()

    def run_job(self) -> bool:
        """Waits for a job and runs it. Returns False if the thread has been told to stop."""
        if job := self._jobs.get():
            self.run_watched(job)
        return job is not None

    def run_watched(self, job: Callable[[], object]) -> None:
        """Runs the job now, and lets `check_health` see how long it is taking."""
        self._busy_since = time.monotonic()
        job()
        self._busy_since = None

    def _finish(self, cause: str) -> None:
        with self._lock:
            self._stop_reason = f"the {self._name}'s thread has stopped{cause}"
        while self._pending:
            _resolve(self._pending.pop(), self.check_health)


def _resolve(future: Future[Result], call: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:  # a panic in a Rust library is not an Exception
            future.set_exception(error)
