"""Where a run's logs go: into the state folder, or into the run's own while that takes no new files.

Serve fails a replica that cannot open its log file, so its processes are given a link, which is moved between the two.
"""

import errno
import shutil
from contextlib import suppress

from outrider.errors import StartupError
from outrider_cluster.local.disks import find_obstacle, has_room
from outrider_cluster.local.run_folder import RunFolder
from outrider_cluster.settings import Settings

_WRONG_PATH = (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Logs:
    def __init__(self, settings: Settings, name: str) -> None:
        """Empties the folder. Its `name` is the address, which no other running server has."""
        self._state_dir, self._warnings = settings.state_dir, set[str]()
        self._home = self.folder = settings.state_dir / "logs" / name
        shutil.rmtree(self._home, ignore_errors=True)
        self._obstacle = self._make_folders()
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
