"""How start-up progress and errors get from Ray's processes to the launcher: JSON lines in a shared file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from outrider.errors import StartupError, first_line


class StartupEvents:
    def __init__(self, path: Path | None) -> None:
        """`path` is None on a cluster, where there is no shared file and Serve's status shows the errors."""
        self._path = path
        self._bytes_read = 0

    def report(self, kind: str, **details: Any) -> None:
        """Never raises: a replica that restarts on a full disk must still come up."""
        if self._path:
            # One unbuffered append, so that lines from several processes cannot interleave.
            with suppress(OSError), self._path.open("ab", buffering=0) as file:
                file.write(f"\n{json.dumps({'kind': kind, 'pid': os.getpid(), **details})}\n".encode())

    def report_progress(self, label: str, fraction: float) -> None:
        self.report("progress", label=label, fraction=fraction)

    @contextmanager
    def reporting_errors(self, part: str) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            self.report("error", message=str(error))
            raise
        except Exception as error:
            self.report("crash", message=f"{part} failed to start: {first_line(error)}")
            raise

    def read_new(self) -> list[dict[str, Any]]:
        unread = self._path.read_bytes()[self._bytes_read :] if self._path and self._path.exists() else b""
        whole_lines = unread[: unread.rfind(b"\n") + 1]
        self._bytes_read += len(whole_lines)
        events = []
        for line in whole_lines.splitlines():
            with suppress(ValueError):  # a full disk may cut a line short, so each also starts with a newline
                events.append(json.loads(line))
        return events
