"""The one thread that may touch a model, and the way to run a call on it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_HUNG_AFTER_S = 300  # far beyond any step


class ModelThread:
    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._stopped = False
        self._busy_since: float | None = None

    async def start(self, load: Callable[[], None], work: Callable[[], None], on_end: Callable[[], None]) -> None:
        """Returns after `load`, or raises what it raised. `work` should then loop on `run_job`."""
        loop = asyncio.get_running_loop()
        loaded: Future[None] = Future()

        def run() -> None:
            try:
                load()
            except Exception as error:
                loaded.set_exception(error)
                return
            loaded.set_result(None)
            try:
                work()
            except Exception:
                logger.exception("the %s failed", self._name)
            finally:
                self._stopped = True
                loop.call_soon_threadsafe(on_end)

        self._thread = threading.Thread(target=run, name=self._name, daemon=True)
        self._thread.start()
        await asyncio.wrap_future(loaded)

    async def stop(self) -> None:
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)

    def check_health(self) -> None:
        if self._stopped:
            raise RuntimeError(f"the {self._name}'s thread has stopped")
        if (since := self._busy_since) and time.monotonic() - since > _HUNG_AFTER_S:
            raise RuntimeError(f"the {self._name}'s thread has hung")

    def post(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def call(self, call: Callable[[], Result]) -> Future[Result]:
        result: Future[Result] = Future()

        def job() -> None:
            if result.set_running_or_notify_cancel():
                result.set_result(call())

        self.post(job)
        return result

    def has_jobs(self) -> bool:
        return not self._jobs.empty()

    def run_job(self) -> bool:
        """Sleeps until there is one. False means stop."""
        if job := self._jobs.get():
            self.run_watched(job)
        return job is not None

    def run_watched(self, job: Callable[[], object]) -> None:
        self._busy_since = time.monotonic()
        job()
        self._busy_since = None
