"""Temporary files that are locked while in use, so that those of a killed process can be found and removed."""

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


def mark_in_use(descriptor: int) -> None:
    """Locks a file or a folder until the descriptor closes or the process dies."""
    with suppress(OSError):  # some network file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextmanager
def temporary_folder(parent: Path) -> Iterator[str]:
    """Yields a locked folder under `parent`, where `remove_abandoned` finds it if this process is killed."""
    make_private_folder(parent)
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder, _opening(Path(folder)) as held:
        mark_in_use(held)
        yield folder


def remove_abandoned(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            if _is_abandoned(path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _is_abandoned(path: Path) -> bool:
    status = path.stat()
    is_empty = not any(path.iterdir()) if path.is_dir() else not status.st_size
    if is_empty and status.st_mtime > time.time() - _JUST_MADE_S:  # its creator may be about to lock it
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
