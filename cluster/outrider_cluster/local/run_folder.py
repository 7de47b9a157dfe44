"""The private, temporary folder of one run. It is the HOME of every Ray process."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from outrider_cluster.events import StartupEvents

# Ray puts Unix sockets about 75 characters deep in here, and their paths may have 103.
_LONGEST_PARENT = 10


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls) -> "RunFolder":
        parent = tempfile.gettempdir()
        path = Path(tempfile.mkdtemp(prefix="outrider-", dir=parent if len(parent) <= _LONGEST_PARENT else "/tmp"))
        # Without this file, Ray asks cloud metadata addresses what it runs on, even with usage statistics off.
        (path / "ray_bootstrap_config.yaml").write_text("{}\n")
        return cls(path)

    @property
    def ray_files(self) -> Path:
        return self.path / "ray"  # a level down, because Ray opens its own folder to every user

    @property
    def ray_logs(self) -> Path:
        return self.ray_files / "session_latest" / "logs"

    @property
    def ready_marker(self) -> Path:
        return self.path / "ready"

    def open_events(self) -> StartupEvents:
        return StartupEvents(self.path / "events.jsonl")
