"""A state disk that a test can fill and free, as a user without root."""

import errno
import resource
import subprocess
import warnings
from pathlib import Path

import psutil

from tests.tools import installed

# The server runs in user and mount namespaces of its own, on a file system that is full before it starts.
_SCRIPT = """
programs=$1 folder=$2
shift 2
"$programs/mount" -t tmpfs -o size=24m,mode=700 tmpfs "$folder" || exit 1
"$programs/cat" /dev/zero > "$folder/ballast" 2> /dev/null
exec "$@"
"""


def choose_disk(state_dir):
    state_dir.mkdir(0o700)
    disk = SmallDisk(state_dir)
    trial = subprocess.run([*disk.wrapper, "/bin/sh", "-c", ":"], capture_output=True, text=True, check=False)
    if trial.returncode == 0:
        return disk
    warnings.warn(f"no cold start on a full disk, and a size limit stands in for it: {trial.stderr}", stacklevel=2)
    return SizeLimit()


class SmallDisk:
    starts_full = True

    def __init__(self, state_dir):
        programs = installed("shell") / "bin"
        unshare = [programs / "unshare", "--user", "--map-root-user", "--mount"]
        self.wrapper = [*unshare, "/bin/sh", "-c", _SCRIPT, "sh", programs, state_dir]

    def fill(self, server):
        """A file that SQLite deletes meanwhile leaves room, so it may be called again."""
        with self._ballast(server).open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    def free(self, server):
        self._ballast(server).unlink()

    def _ballast(self, server):
        return Path(f"/proc/{server.process.pid}/root{server.state_dir}/ballast")


class SizeLimit:
    """Where user namespaces are refused, as in most containers: every write of a replica to a file fails.

    Ray could not start under that limit, so this disk does not start full.
    """

    starts_full = False
    wrapper = ()

    def fill(self, server):
        if not hasattr(self, "_replicas"):
            self._replicas = [psutil.Process(entry["pid"]) for entry in server.replicas().values()]
        self._limit(0)

    def free(self, server):
        self._limit(resource.getrlimit(resource.RLIMIT_FSIZE)[0])

    def _limit(self, size):
        for process in self._replicas:
            process.rlimit(psutil.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
