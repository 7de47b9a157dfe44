"""Moves records from the query log into the replay buffer."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from outrider.trace import Trace
from outrider_learning.config import Storage
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.errors import BadRecord
from outrider_learning.last_error import LastError
from outrider_learning.log.backends import open_source
from outrider_learning.log.base import Source
from outrider_learning.log.record import decode
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.threads import PollingThread

_IDLE_POLL_S = 1.0


class LogConsumer:
    """Runs on its own thread, so that a broker that hangs delays neither the lease nor a job."""

    def __init__(self, deployment: Deployment, on_new: Callable[[Trace], None]) -> None:
        self._deployment = deployment
        self._on_new = on_new
        self._counts = Counter(dict.fromkeys(("added", "bad", "foreign", "unwanted"), 0))
        self._lag: int | None = None
        self._source: tuple[str, Source] | None = None
        self._last_error = LastError("reading the query log")
        self._waiting: list[threading.Event] = []
        self._thread = PollingThread("log-consumer", self._poll, self._last_error, on_stop=self._close_source)

    def catch_up(self, timeout: float) -> None:
        """Waits until the records that are in the log now have been consumed, or until that fails or times out."""
        self._waiting.append(done := threading.Event())
        self._thread.wake()
        done.wait(timeout)

    def status(self) -> dict[str, Any]:
        return {**self._counts, "lag": self._lag, "error": self._last_error.message}

    def stop(self) -> None:
        self._thread.stop()

    def _poll(self) -> float:
        num_waiting, may_have_more = len(self._waiting), False
        with self._last_error.catching():
            may_have_more = self._consume_batch()
        if may_have_more:
            return 0
        for _ in range(num_waiting):  # only callers that were already waiting when this read began
            self._waiting.pop(0).set()
        return _IDLE_POLL_S

    def _consume_batch(self) -> bool:
        """Moves one batch into the buffer, and returns whether there may be more."""
        storage = self._deployment.storage
        buffer = ReplayBuffer(storage)
        source = self._open_source(storage, buffer.name())
        payloads, entries, counts = source.read(), [], Counter[str]()
        for payload in payloads:
            try:
                record = decode(payload)
            except BadRecord:
                counts["bad"] += 1
                continue
            if record.fingerprint in storage.target_fingerprints:
                entries.append((record, payload))
            else:
                counts["foreign"] += 1
        known = self._deployment.record
        is_refused = known.is_barred if storage.kafka else known.is_purged
        wanted = [(record, payload) for record, payload in entries if not is_refused(record.tenant, record.created)]
        added = buffer.add(wanted) if wanted else []
        self._counts.update(counts, added=len(added), unwanted=len(entries) - len(added))
        for record in added:
            self._on_new(record.trace)
        source.commit()  # last, so that a crash before this line repeats the batch and loses nothing
        self._lag = source.lag()
        return bool(payloads or self._lag)

    def _open_source(self, storage: Storage, name: str) -> Source:
        if self._source and self._source[0] != name:
            self._close_source()
        self._source = self._source or (name, open_source(storage, name))
        return self._source[1]

    def _close_source(self) -> None:
        if self._source:
            self._source[1].close()
            self._source = None
