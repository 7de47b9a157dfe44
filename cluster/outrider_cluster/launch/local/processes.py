"""Ends every process in the driver's session."""

import os
import time
from contextlib import suppress

import psutil

_GIVE_UP_AFTER_S = 30  # a process stuck in the kernel cannot be killed


def kill_session(session_id: int) -> None:
    """Kills all but the caller.

    Orphans keep their session, so this finds what a walk of the process tree would miss.
    """
    deadline = time.monotonic() + _GIVE_UP_AFTER_S
    while (members := _living_members(session_id)) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _living_members(session_id: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid not in (0, os.getpid()) and os.getsid(pid) == session_id:
                process = psutil.Process(pid)
                # A zombie whose other threads are still exiting holds on to its memory and its ports.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    members.append(process)
    return members
