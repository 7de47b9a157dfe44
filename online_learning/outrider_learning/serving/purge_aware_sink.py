"""Writes records where the deployment's record says, and skips those that were purged or expired while queued."""

import threading
import time
from collections.abc import Callable, Sequence

from outrider_learning.config import Storage
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.log.base import Sink
from outrider_learning.log.record import Record


class PurgeAwareSink:
    def __init__(
        self, deployment: Deployment, open_sink: Callable[[Storage], Sink], *, is_in_store: bool = False
    ) -> None:
        self._deployment = deployment
        self._open_sink = open_sink
        self._is_in_store = is_in_store
        self._opened: tuple[Storage, Sink] | None = None
        self._writing = threading.Lock()

    def append(self, records: Sequence[Record]) -> int:
        deployment = self._deployment
        storage = deployment.require_store() if self._is_in_store else deployment.storage
        if self._opened is None or self._opened[0] != storage:
            self.close()
            self._opened = storage, self._open_sink(storage)
        with self._writing:
            is_purged, oldest = deployment.record.is_purged, time.time() - storage.retention_seconds
            kept = [one for one in records if one.created > oldest and not is_purged(one.tenant, one.created)]
            return self._opened[1].append(kept)

    def wait(self) -> None:
        """Waits for any write in progress. After that, nothing is written that an already known purge covers."""
        with self._writing:
            pass

    def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            opened[1].close()
