"""Queues records from the engine's thread and writes them on another, so that the engine never waits."""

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
    """A record leaves the queue only once it is written. A retry may write it twice; the buffer drops repeated ids."""

    def __init__(self, sink: Sink, max_queued_bytes: int = _MAX_QUEUED_BYTES, name: str = "the query log") -> None:
        self._queue: deque[Record] = deque()
        self._capacity = self._free_bytes = max_queued_bytes
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._num_logged = self._num_dropped = 0
        self._last_error = LastError(name)
        self._thread = start_thread("query-log", lambda: self._run(sink), self._last_error, self._stopping)

    @property
    def is_nearly_full(self) -> bool:
        return self._free_bytes < self._capacity / 4

    def offer(self, record: Record) -> bool:
        """Queues the record, or drops it if the queue is full. Returns whether it was queued."""
        with self._changed:
            if _size(record) > self._free_bytes:
                self._num_dropped += 1
                return False
            self._free_bytes -= _size(record)
            self._queue.append(record)
            self._changed.notify()
        return True

    def status(self) -> dict[str, Any]:
        with self._changed:
            counts = {"logged": self._num_logged, "queued": len(self._queue), "dropped": self._num_dropped}
        return counts | {"error": self._last_error.message}

    def stop(self) -> None:
        self._stopping.set()
        with self._changed:
            self._changed.notify()
        self._thread.join()

    def _run(self, sink: Sink) -> None:
        while batch := self._wait_for_batch():
            with self._last_error.catching():
                num_evicted = sink.append(batch)
                with self._changed:
                    self._free_bytes += sum(_size(self._queue.popleft()) for _ in batch)
                    self._num_logged += len(batch)
                    self._num_dropped += num_evicted
            if self._last_error.message and self._stopping.wait(_RETRY_DELAY_S):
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
