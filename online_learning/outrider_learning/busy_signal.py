"""Tells trainers on this machine whether any target on it is decoding.

Each busy target locks one byte of a shared file. The system drops the lock if the target dies, and a trainer can test
for locks without taking one, so neither side ever waits for the other.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


class BusySignal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._is_set = False
        self._open()

    def set(self, busy: bool) -> None:
        if busy == self._is_set:
            return
        self._is_set = busy
        if (descriptor := self._open()) is not None:
            with suppress(OSError):  # a process with the same pid in another container may hold this byte
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if busy else fcntl.LOCK_UN, 1, os.getpid())

    def others_are_busy(self) -> bool:
        if (descriptor := self._open()) is None:
            return False
        try:
            os.lockf(descriptor, os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def _open(self) -> int | None:
        """Returns the file's descriptor, or None. It is retried on each use, since the disk may have been full."""
        if self._descriptor is None:
            with suppress(OSError):
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        return self._descriptor
