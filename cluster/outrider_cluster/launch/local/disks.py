"""Whether a folder can take new files."""

import errno
import os
import tempfile
from pathlib import Path


def find_write_error(folder: Path, wanted_bytes: int) -> OSError | None:
    """Returns why the folder cannot take `wanted_bytes`, or None. It creates the folder if it is missing.

    It also creates a test file, since quotas and access lists show in no other way.
    """
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        return error
    return None if has_room(folder, wanted_bytes) else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def has_room(folder: Path, wanted_bytes: int = 1) -> bool:
    """Checks without writing, so it may be called often. A total of 0 blocks or inodes means no such limit."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    free_blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
    has_bytes = not disk.f_blocks or free_blocks * disk.f_frsize >= wanted_bytes
    return has_bytes and (not disk.f_files or disk.f_favail > 0) and os.access(folder, os.W_OK)
