"""The private, temporary folder of one run. It is the HOME of every Ray process."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from outrider.errors import StartupError
from outrider_cluster.events import StartupEvents
from outrider_cluster.local.disks import find_obstacle
from outrider_cluster.settings import home_folder

# Ray puts Unix sockets about 75 characters deep in here, and their paths may have 103. It also quotes paths poorly.
_USABLE_PARENT = re.compile(r"/[A-Za-z0-9_./-]{1,9}")
_USUAL_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")
_ROOM_BYTES = 8 << 20
# Object stores' credentials and CUDA's compiled kernels.
_KEPT_FROM_HOME = (".aws", ".azure", ".boto", ".config", ".netrc", ".nv", ".ssh")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls) -> "RunFolder":
        run = cls(Path(tempfile.mkdtemp(prefix="outrider-", dir=_choose_parent())))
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

    def open_events(self) -> StartupEvents:
        return StartupEvents(self.path / "events.jsonl")


def _choose_parent() -> str:
    for parent in (os.environ.get("TMPDIR", "").rstrip("/"), *_USUAL_PARENTS):
        is_usable = _USABLE_PARENT.fullmatch(parent) and os.path.isdir(parent)  # noqa: PTH112
        if is_usable and not find_obstacle(Path(parent), _ROOM_BYTES):
            return parent
    raise StartupError(
        f"none of {', '.join(_USUAL_PARENTS)} can take {_ROOM_BYTES >> 20} MiB of temporary files; "
        "free one, or set TMPDIR to a path of up to 10 characters"
    )
