"""Keeps the hidden states that the running task reads from being evicted."""

import time

from outrider.names import split_lineage
from outrider.speculative.registry import HEADS
from outrider_learning.config import Storage
from outrider_learning.last_error import LastError
from outrider_learning.log.record import decode
from outrider_learning.storage.hidden_states import FeatureStore, shard_id
from outrider_learning.tasks import Task, TrainingTask, list_records

_HOLD_S, _RENEW_S, _RETRY_S = 120.0, 30.0, 5.0  # the margin covers a difference between the nodes' clocks


class ShardHolder:
    """A task runs even if its hold cannot be written, as on a full disk. It skips the shards that it loses."""

    def __init__(self) -> None:
        self._task: Task | None = None
        self._ids: frozenset[str] = frozenset()
        self._used_until = 0.0
        self._next_write: float | None = None
        self._last_error = LastError("holding a task's hidden states")

    @property
    def error(self) -> str | None:
        return self._last_error.message

    def follow(self, storage: Storage, task: Task | None) -> None:
        """Takes, renews or ends the hold. Call it often, with the task that is running."""
        if task is not self._task:
            self._task = task
            if (ids := _find_shard_ids(task)) or self._ids:
                self._ids, self._next_write = ids, time.monotonic()
            if ids and isinstance(task, TrainingTask):
                self._used_until = task.data_until
        if self._next_write is not None and time.monotonic() >= self._next_write:
            self._next_write = time.monotonic() + _RETRY_S
            with self._last_error.catching():
                FeatureStore(storage).hold(self._ids, time.time() + _HOLD_S, self._used_until)
                self._next_write = time.monotonic() + _RENEW_S if self._ids else None


def _find_shard_ids(task: Task | None) -> frozenset[str]:
    if task is None or split_lineage(task.lineage)[0] not in HEADS:
        return frozenset()
    return frozenset(shard_id(decode(payload).id) for payload in list_records(task))
