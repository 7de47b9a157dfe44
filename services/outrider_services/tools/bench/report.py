"""Everything that a run found, and its form as JSON."""

import json
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from outrider_services.tools.bench.endpoint import Endpoint
from outrider_services.tools.bench.figures import LoadResult
from outrider_services.tools.bench.runner import FinishedRound
from outrider_services.tools.bench.settings import Settings

FORMAT_VERSION = 1


@dataclass
class BenchReport:
    """Filled in as the run goes, so that an interrupted run keeps its finished rounds."""

    settings: Settings
    baseline: str
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    endpoints: list[Endpoint] = field(default_factory=list)
    rounds: list[FinishedRound] = field(default_factory=list)
    results: list[LoadResult] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    interrupted: bool = False
    client_cores_used: float = 0.0

    @property
    def arms(self) -> list[str]:
        return [endpoint.arm.name for endpoint in self.endpoints]


def to_json(report: BenchReport) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "started": report.started,
        "interrupted": report.interrupted,
        "settings": asdict(report.settings) | {"baseline": report.baseline},
        "client": describe_client() | {"cores_used": report.client_cores_used},
        "arms": [_arm(endpoint) for endpoint in report.endpoints],
        "warnings": report.warnings,
        "results": [{"label": result.load.label} | asdict(result) for result in report.results],
        "samples": list(_samples(report.rounds)),
    }
    return json.dumps(document, indent=1, default=str) + "\n"


def describe_client() -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "platform": platform.platform(),
        "python": platform.python_version(),
    }


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _arm(endpoint: Endpoint) -> dict[str, Any]:
    # Field by field, so that the key stays out.
    return {
        "name": endpoint.arm.name,
        "url": endpoint.arm.url,
        "model": endpoint.model,
        "owned_by": endpoint.owned_by,
        "body": endpoint.arm.body,
        "isolation": endpoint.isolation,
        "sampling": endpoint.sampling,
    }


def _samples(rounds: Sequence[FinishedRound]) -> Iterator[dict[str, Any]]:
    for index, finished in enumerate(rounds):
        for arm, turn in finished.turns.items():
            for sample in turn:
                yield {
                    "arm": arm,
                    "load": sample.request.load.label,
                    "round": index,
                    "request": sample.request.number,
                    "line": sample.row.line,
                    "category": sample.row.category,
                    "arrival_s": sample.arrival_s,
                    "finish_s": sample.finish_s,
                    "error": sample.error,
                    "reply": asdict(sample.reply) if sample.reply else None,
                }
