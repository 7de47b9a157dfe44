"""File locks that tell a running server's files from a dead one's: a lock ends with its process, however that ends."""

import fcntl
import os
from pathlib import Path


def hold(path: Path) -> bool:
    """Locks a file or a folder for the life of this process. Returns False if that fails."""
    try:
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
    except OSError:
        return False
    return True


def is_abandoned(path: Path) -> bool:
    """Whether it is certain that no process holds a lock on the path."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return True
