"""Takes records from the engine's thread without ever making it wait."""

import threading
from collections import deque
from itertools import islice
from typing import Any

from outrider_learning.last_error import LastError
from outrider_learning.log.base import MAX_BATCH, Sink
from outrider_learning.log.record import Record
from outrider_learning.threads import start_thread

_MAX_QUEUED_BYTES = 64 << 20
_OVERHEAD_BYTES = 1024  # of a record's Python objects
_RETRY_DELAY_S = 1


class LogWriter:
    """A record leaves the queue only once the log has it. A retry may write it twice, which its id makes harmless."""

    def __init__(self, sink: Sink, max_queued_bytes: int = _MAX_QUEUED_BYTES, name: str = "the query log") -> None:
        self._queue: deque[Record] = deque()
        self._room = max_queued_bytes
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._num_logged = self._num_dropped = 0
        self._problem = LastError(name)
        self._thread = start_thread("query-log", lambda: self._run(sink), self._problem, self._stopping)

    def offer(self, record: Record) -> bool:
        """Returns whether there was room for it."""
        with self._changed:
            if _size(record) > self._room:
                self._num_dropped += 1
                return False
            self._room -= _size(record)
            self._queue.append(record)
            self._changed.notify()
        return True

    def status(self) -> dict[str, Any]:
        with self._changed:
            counts = {"logged": self._num_logged, "queued": len(self._queue), "dropped": self._num_dropped}
        return counts | {"error": self._problem.message}

    def stop(self) -> None:
        self._stopping.set()
        with self._changed:
            self._changed.notify()
        self._thread.join()

    def _run(self, sink: Sink) -> None:
        while batch := self._wait_for_batch():
            with self._problem.catching():
                num_evicted = sink.append(batch)
                with self._changed:
                    self._room += sum(_size(self._queue.popleft()) for _ in batch)
                    self._num_logged += len(batch)
                    self._num_dropped += num_evicted
            if self._problem.message and self._stopping.wait(_RETRY_DELAY_S):
                break
        sink.close()

    def _wait_for_batch(self) -> list[Record]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopping.is_set())
            return list(islice(self._queue, MAX_BATCH))


def _size(record: Record) -> int:
    trace = record.trace
    features = sum(rows.nbytes for rows in trace.features.by_layer.values()) if trace.features else 0
    return _OVERHEAD_BYTES + trace.tokens.nbytes + trace.top_ids.nbytes + trace.top_logprobs.nbytes + features
