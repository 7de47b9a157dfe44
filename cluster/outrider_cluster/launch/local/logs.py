"""Where a run's logs go: into the state folder, or into the run's temporary folder while that is not writable.

Serve fails a replica that cannot open its log file, so its processes get a symlink, which moves between the two.
"""

import errno
import shutil
from contextlib import suppress
from pathlib import Path

from outrider.errors import StartupError
from outrider_cluster.config.settings import Settings
from outrider_cluster.launch.local.disks import find_write_error, has_room
from outrider_cluster.launch.local.locks import hold, is_abandoned
from outrider_cluster.launch.local.run_folder import RunFolder

_WRONG_PATH = (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
KEPT_RUNS = 5
_AUTO_PORT_PREFIX = "picked-"


class Logs:
    def __init__(self, settings: Settings, name: str) -> None:
        """Rotates the last run's logs. `name` is the server's address, which no other running server has."""
        self._state_dir, self._warnings = settings.state_dir, set[str]()
        self._state_logs = self.folder = (
            settings.state_dir / "logs" / (name if settings.port else _AUTO_PORT_PREFIX + name)
        )
        with suppress(OSError):  # new logs then join the old ones
            _rotate(self._state_logs)
        self._write_error = self._make_folders()
        if not settings.port and hold(self._state_logs):
            with suppress(OSError):
                _prune_auto_port_logs(self._state_logs.parent)
        if self._write_error and self._write_error.errno in _WRONG_PATH and "state_dir" in settings.model_fields_set:
            raise StartupError(f"cannot use {settings.state_dir} as the state folder: {self._write_error.strerror}")

    def update_link(self, run: RunFolder) -> str | None:
        """Points the run's symlink at a folder that is writable now. Returns a warning, once for each cause."""
        is_full = not has_room(self._state_logs)
        if self._write_error or is_full:
            self._write_error = self._make_folders()
            is_full = not has_room(self._state_logs)
        before, self.folder = self.folder, run.spare_logs if self._write_error else self._state_logs
        if self.folder != before or not run.logs.is_symlink():
            with suppress(OSError):
                (link := run.logs.with_suffix(".new")).symlink_to(self.folder)
                link.replace(run.logs)
        reason = self._write_error.strerror if self._write_error else "its disk is full" if is_full else None
        if not reason or reason in self._warnings:
            return None
        self._warnings.add(reason)
        return (
            f"cannot write to the state folder {self._state_dir} ({reason}); until that changes, it keeps nothing new"
        )

    def keep_after_crash(self, run: RunFolder) -> str:
        """Copies the logs out of the run's folder before it is deleted. Returns where the user should look."""
        if self._make_folders():
            return f"no logs were kept, since {self._state_dir} cannot be written"
        for source, name in (run.ray_logs, "ray"), (run.spare_logs, ""):
            with suppress(OSError):
                shutil.copytree(source, self._state_logs / name, dirs_exist_ok=True)
        return f"logs: {self._state_logs}"

    def _make_folders(self) -> OSError | None:
        """Creates the folders one at a time, so that each is private, and returns the first error.

        It asks for no free space: an empty log file is enough, since logging resumes once there is room.
        """
        folders = self._state_dir, self._state_logs.parent, self._state_logs
        return next(filter(None, (find_write_error(folder, 0) for folder in folders)), None)


def _rotate(folder: Path) -> None:
    """Renames the folder to NAME.1, and so on. An empty one stays, so a failed start evicts no earlier run's logs."""
    if not any(folder.iterdir()):
        return
    names = [folder, *(folder.with_name(f"{folder.name}.{age}") for age in range(1, KEPT_RUNS + 1))]
    free = next((age for age, name in enumerate(names) if not name.exists()), KEPT_RUNS)
    shutil.rmtree(names[free], ignore_errors=True)
    for age in range(free, 0, -1):
        names[age - 1].rename(names[age])


def _prune_auto_port_logs(logs: Path) -> None:
    """Keeps the newest few runs' logs of `--port 0`. Each has another address, so rotation does not limit them."""
    ended = [folder for folder in logs.glob(f"{_AUTO_PORT_PREFIX}*") if is_abandoned(folder)]
    used = sorted((folder for folder in ended if any(folder.iterdir())), key=lambda folder: folder.stat().st_mtime_ns)
    for folder in set(ended) - set(used[-KEPT_RUNS:]):
        shutil.rmtree(folder, ignore_errors=True)
