"""Background threads that report their errors and keep running."""

import threading
from collections.abc import Callable

from outrider_learning.last_error import RESTART_DELAY_S, LastError


def start_thread(
    name: str, run: Callable[[], None], last_error: LastError, stopping: threading.Event
) -> threading.Thread:
    """Starts a thread that calls `run` again whenever it raises. `run` should clear `last_error` once it works."""

    def keep_running() -> None:
        while True:
            try:
                return run()
            except BaseException as error:
                last_error.report(error)
            if stopping.wait(RESTART_DELAY_S):
                return None

    thread = threading.Thread(target=keep_running, name=name, daemon=True)
    thread.start()
    return thread


class PollingThread:
    """Calls `poll` until it is stopped. Each call returns the seconds to wait before the next one."""

    def __init__(
        self, name: str, poll: Callable[[], float], last_error: LastError, on_stop: Callable[[], None] = lambda: None
    ) -> None:
        """`on_stop` runs on the thread itself, after the last poll."""
        self._poll = poll
        self._on_stop = on_stop
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._thread = start_thread(name, self._run, last_error, self._stopping)

    def wake(self) -> None:
        """Ends the current wait, or skips the next one if a poll is running."""
        self._wake.set()

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            delay_s = self._poll()
            if not self._stopping.is_set():  # the clear above may have undone the wake-up from `stop`
                self._wake.wait(delay_s)
        self._on_stop()
