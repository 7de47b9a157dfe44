"""A target's part in learning: it logs its requests, follows the registry, and tells trainers when it is busy."""

import threading
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.trace import Trace
from outrider_learning.busy import BusySignal
from outrider_learning.config import Storage
from outrider_learning.follower import BetweenSteps, Follower
from outrider_learning.log.backends import open_sink
from outrider_learning.log.record import Record, digest_prompt
from outrider_learning.log.writer import LogWriter

if TYPE_CHECKING:
    from outrider.engine import Engine

_MAX_PAUSE_S = 0.25  # for each piece of a load, so that a server that is never idle still swaps
_FIRST_LOAD_TIMEOUT_S = 15


class TargetLearning:
    def __init__(self, storage: Storage, base_draft: Path | None, *, logs: bool) -> None:
        self.logs = logs
        self._storage = storage
        self._base_draft = base_draft
        self._busy = BusySignal(storage.busy_file)
        self._idle = threading.Event()
        self._idle.set()
        self._writer = LogWriter(lambda: open_sink(storage)) if logs else None

    def start(self, engine: "Engine", between_steps: BetweenSteps) -> None:
        """Waits a moment for the active draft, so that a restart does not begin on the base."""
        self._follower = Follower(self._storage, engine, self._base_draft, between_steps, self._pause)
        self._follower.has_tried.wait(_FIRST_LOAD_TIMEOUT_S)

    def stop(self) -> None:
        self._follower.stop()
        if self._writer:
            self._writer.stop()

    def set_busy(self, busy: bool) -> None:
        self._busy.set(busy)
        (self._idle.clear if busy else self._idle.set)()

    def log(self, trace: Trace, tenant: str, arrived: float) -> None:
        if self._writer:
            fingerprint = self._storage.target_fingerprint
            self._writer.offer(Record(uuid.uuid4().hex, arrived, fingerprint, tenant, digest_prompt(trace), trace))

    def status(self) -> dict[str, Any]:
        return self._follower.status() | {"query_log": self._writer.status() if self._writer else None}

    def _pause(self) -> None:
        self._idle.wait(_MAX_PAUSE_S)
