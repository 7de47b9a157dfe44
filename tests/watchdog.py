"""Ends the servers that tests started, however pytest itself ends."""

import subprocess
import sys
from contextlib import suppress
from functools import cache

import psutil

from outrider_cluster.launch.local.processes import kill_session


@cache
def _watchdog():
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )


def watch(pid):
    """The process must lead a session of its own."""
    _watchdog().stdin.write(b"%d\n" % pid)


if __name__ == "__main__":
    leaders = []
    for line in sys.stdin:
        with suppress(psutil.Error):
            leaders.append(psutil.Process(int(line)))
    for leader in leaders:
        if leader.is_running():  # which is false if another process has taken its id
            kill_session(leader.pid)
