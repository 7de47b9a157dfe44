"""Where a run's logs go: into the state folder, or into the run's own while that takes no new files.

Serve fails a replica that cannot open its log file, so its processes are given a link, which is moved between the two.
"""

import errno
import shutil
from contextlib import suppress
from pathlib import Path

from outrider.errors import StartupError
from outrider_cluster.config.settings import Settings
from outrider_cluster.launch.local.disks import find_obstacle, has_room
from outrider_cluster.launch.local.locks import hold, is_abandoned
from outrider_cluster.launch.local.run_folder import RunFolder

_WRONG_PATH = (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
KEPT_RUNS = 5
_PICKED = "picked-"


class Logs:
    def __init__(self, settings: Settings, name: str) -> None:
        """Sets the last run's logs aside. The folder's `name` is the address, which no other running server has."""
        self._state_dir, self._warnings = settings.state_dir, set[str]()
        self._home = self.folder = settings.state_dir / "logs" / (name if settings.port else _PICKED + name)
        with suppress(OSError):  # new logs then join the old ones
            _rotate(self._home)
        self._obstacle = self._make_folders()
        if not settings.port and hold(self._home):
            with suppress(OSError):
                _prune_picked(self._home.parent)
        if self._obstacle and self._obstacle.errno in _WRONG_PATH and "state_dir" in settings.model_fields_set:
            raise StartupError(f"cannot use {settings.state_dir} as the state folder: {self._obstacle.strerror}")

    def direct(self, run: RunFolder) -> str | None:
        """Points the run's link at the folder that works now. Returns a warning, the first time that it applies."""
        is_full = not has_room(self._home)
        if self._obstacle or is_full:
            self._obstacle = self._make_folders()
            is_full = not has_room(self._home)
        before, self.folder = self.folder, run.spare_logs if self._obstacle else self._home
        if self.folder != before or not run.logs.is_symlink():
            with suppress(OSError):
                (link := run.logs.with_suffix(".new")).symlink_to(self.folder)
                link.replace(run.logs)
        reason = self._obstacle.strerror if self._obstacle else "its disk is full" if is_full else None
        if not reason or reason in self._warnings:
            return None
        self._warnings.add(reason)
        return (
            f"cannot write to the state folder {self._state_dir} ({reason}); until that changes, it keeps nothing new"
        )

    def keep_after_crash(self, run: RunFolder) -> str:
        """Saves what would go with the run's folder. Returns where the user should look."""
        if self._make_folders():
            return f"no logs were kept, since {self._state_dir} cannot be written"
        for source, name in (run.ray_logs, "ray"), (run.spare_logs, ""):
            with suppress(OSError):
                shutil.copytree(source, self._home / name, dirs_exist_ok=True)
        return f"logs: {self._home}"

    def _make_folders(self) -> OSError | None:
        """One at a time, so that each is private. An empty file is enough: its log resumes once there is room."""
        folders = self._state_dir, self._home.parent, self._home
        return next(filter(None, (find_obstacle(folder, 0) for folder in folders)), None)


def _rotate(folder: Path) -> None:
    """A start that failed before it logged anything pushes out no earlier run."""
    if not any(folder.iterdir()):
        return
    names = [folder, *(folder.with_name(f"{folder.name}.{age}") for age in range(1, KEPT_RUNS + 1))]
    free = next((age for age, name in enumerate(names) if not name.exists()), KEPT_RUNS)
    shutil.rmtree(names[free], ignore_errors=True)
    for age in range(free, 0, -1):
        names[age - 1].rename(names[age])


def _prune_picked(logs: Path) -> None:
    """Under `--port 0` each run has another address, so they share one bound."""
    ended = [folder for folder in logs.glob(f"{_PICKED}*") if is_abandoned(folder)]
    used = sorted((folder for folder in ended if any(folder.iterdir())), key=lambda folder: folder.stat().st_mtime_ns)
    for folder in set(ended) - set(used[-KEPT_RUNS:]):
        shutil.rmtree(folder, ignore_errors=True)
