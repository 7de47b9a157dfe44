"""Tells what a running server uses from what a dead one left: a lock ends with its process, however that ends."""

import fcntl
import os
from pathlib import Path


def hold(path: Path) -> bool:
    """Locks a file or a folder for the life of this process, if its file system can."""
    try:
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
    except OSError:
        return False
    return True


def is_abandoned(path: Path) -> bool:
    """False wherever that is not certain."""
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
