"""The private, temporary folder of one run. It is the HOME and the working directory of every Ray process."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from outrider.errors import StartupError
from outrider_cluster.config.paths import home_folder
from outrider_cluster.launch.local.disks import find_write_error
from outrider_cluster.launch.local.locks import hold, is_abandoned
from outrider_cluster.startup_events import StartupEvents
from outrider_services.tools.admin_client.local_key import KEY_LINK

# Ray puts Unix sockets about 75 characters deep in here, and their paths may have 103. It also quotes paths poorly.
_USABLE_PARENT = re.compile(r"/[A-Za-z0-9_./-]{1,9}")
_USUAL_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")
_PREFIX, _LOCK = "outrider-", "outrider-run.lock"
_ROOM_BYTES = 8 << 20
# Object stores' credentials and CUDA's compiled kernels.
_KEPT_FROM_HOME = (".aws", ".azure", ".boto", ".config", ".netrc", ".nv", ".ssh")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls) -> "RunFolder":
        """Creates a folder that is locked for as long as this process lives, after removing those of killed runs."""
        _clear_abandoned()
        run = cls(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_choose_parent())))
        (lock := run.path / "new.lock").touch(0o600)
        if hold(lock):  # locked before the rename, or another start could take this folder for abandoned
            lock.rename(run.path / _LOCK)
        # Without this file, Ray's dashboard asks cloud metadata addresses what it runs on, even with statistics off.
        (run.path / "ray_bootstrap_config.yaml").write_text("{}\n")
        run.spare_logs.mkdir(0o700)
        for name in _KEPT_FROM_HOME:
            if os.path.exists(real := home_folder() / name):  # noqa: PTH110 (pathlib raises if it may not look)
                (run.path / name).symlink_to(real)
        return run

    @property
    def ray_files(self) -> Path:
        return self.path / "ray"  # a level down, because Ray opens its own folder to every user

    @property
    def ray_logs(self) -> Path:
        return self.ray_files / "session_latest" / "logs"

    @property
    def logs(self) -> Path:
        """A link to the folder that takes new log files."""
        return self.path / "logs"

    @property
    def spare_logs(self) -> Path:
        return self.path / "spare-logs"

    @property
    def ready_marker(self) -> Path:
        return self.path / "ready"

    @property
    def key_link(self) -> Path:
        """Where commands look for the admin key."""
        return self.path / KEY_LINK

    def open_events(self) -> StartupEvents:
        return StartupEvents(self.path / "events.jsonl")


def _list_parents() -> list[str]:
    parents = (os.environ.get("TMPDIR", "").rstrip("/"), *_USUAL_PARENTS)
    return [parent for parent in parents if _USABLE_PARENT.fullmatch(parent) and os.path.isdir(parent)]  # noqa: PTH112


def _clear_abandoned() -> None:
    for parent in _list_parents():
        for folder in Path(parent).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if folder.lstat().st_uid == os.geteuid() and is_abandoned(folder / _LOCK):
                    shutil.rmtree(folder, ignore_errors=True)  # it follows no link


def _choose_parent() -> str:
    for parent in _list_parents():
        if not find_write_error(Path(parent), _ROOM_BYTES):
            return parent
    raise StartupError(
        f"none of {', '.join(_USUAL_PARENTS)} can take {_ROOM_BYTES >> 20} MiB of temporary files; "
        "free one, or set TMPDIR to a path of up to 10 characters"
    )
