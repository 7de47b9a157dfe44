"""Folders that only their owner can read, and temporary files that outlast no process unnoticed."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outrider_learning.private_folder import make_private_folder

_JUST_MADE_S = 10


def hold(descriptor: int) -> None:
    """Marks a file or a folder as in use, until the descriptor closes or the process dies."""
    with suppress(OSError):  # some network file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextmanager
def temporary_folder(parent: Path) -> Iterator[str]:
    """Inside the state folder, where `remove_abandoned` finds whatever a killed process has left."""
    make_private_folder(parent)
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder, _opening(Path(folder)) as held:
        hold(held)
        yield folder


def remove_abandoned(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            if _is_abandoned(path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _is_abandoned(path: Path) -> bool:
    status = path.stat()
    is_empty = not any(path.iterdir()) if path.is_dir() else not status.st_size
    if is_empty and status.st_mtime > time.time() - _JUST_MADE_S:  # its maker may be about to hold it
        return False
    with _opening(path) as descriptor, suppress(OSError):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@contextmanager
def _opening(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
