"""Tells a start that is slow from one that is stuck."""

from contextlib import suppress
from typing import Any

import psutil

STALL_SECONDS = 300
_LONGEST_TICK_S = 15  # a longer gap means that the launcher itself was stopped
# Well above what an idle replica does in STALL_SECONDS.
_WORK_CPU_SECONDS = 15
_WORK_BYTES = 16 << 20


class StallDetector:
    """A start makes progress while it reports events, or a replica that is loading computes or reads."""

    def __init__(self, now: float) -> None:
        self._last_tick = now
        self._quiet_seconds = 0.0
        self._loaders: set[int] = set()
        self._work_seen = 0.0

    def note(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "progress":
                self._loaders.add(event["pid"])
            case "loaded":
                self._loaders.discard(event["pid"])
            case "deployed":
                self._loaders.clear()
        self._restart()

    def has_stalled(self, now: float) -> bool:
        self._quiet_seconds += min(now - self._last_tick, _LONGEST_TICK_S)
        self._last_tick = now
        if self._quiet_seconds >= STALL_SECONDS and sum(map(_count_work, self._loaders)) >= self._work_seen + 1:
            self._restart()
        return self._quiet_seconds >= STALL_SECONDS

    def _restart(self) -> None:
        self._quiet_seconds, self._work_seen = 0, sum(map(_count_work, self._loaders))


def _count_work(pid: int) -> float:
    """Returns a process's CPU time and disk reads, scaled so that 1 counts as progress.

    The CPU time of finished children is included, since a compiler runs as one.
    """
    work = 0.0
    with suppress(psutil.Error, AttributeError, ValueError):  # not every system counts reads
        process = psutil.Process(pid)
        work += sum(process.cpu_times()[:4]) / _WORK_CPU_SECONDS
        work += process.io_counters().read_bytes / _WORK_BYTES
    return work
