"""What the launcher prints."""

import json
import shlex
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from outrider_cluster.settings import Settings, variable_name


class StartupProgress:
    """A bar for each stage on a terminal, and a line for each elsewhere."""

    def __init__(self) -> None:
        self._console = Console()
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self._bars = Progress(
            *columns, console=self._console, transient=True, refresh_per_second=4, disable=not self._console.is_terminal
        )
        self._stages: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def show(self, label: str, fraction: float | None = None) -> None:
        if label not in self._stages:
            for stage in self._stages.values():
                self._bars.update(stage, total=1, completed=1)
            self._stages[label] = self._bars.add_task(label, total=None)
            if not self._console.is_terminal:
                print(label, flush=True)
        if fraction is not None:
            self._bars.update(self._stages[label], total=1, completed=fraction)


def describe_server(settings: Settings, info: dict[str, Any], url: str, logs: str, *, loopback_only: bool) -> str:
    body = {"model": settings.target, "messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    key = f' -H "Authorization: Bearer ${variable_name("api_key")}"' if settings.api_key else ""
    lines = [
        f"  Target   {settings.target}",
        f"  Draft    {settings.draft_model or 'none'}",
        f"  Runs on  {info['device']}, {info['backend']} kernels, {info['dtype']}",
        f"  Context  {info['max_model_len']:,} tokens; the KV cache holds {info['kv_cache_tokens']:,}"
        f" ({info['kv_cache_bytes'] / 1e9:.2f} GB)",
        f"  Logs     {logs}",
    ]
    if settings.learn:
        lines.append("  Keeps    recent replies, in memory only, as guesses; store: false or --no-learn opts out")
    if info["fallback_reason"]:
        lines.append(f"  Note     the native kernels are off: {info['fallback_reason']}")
    if not loopback_only and not settings.api_key:
        lines.append(f"  Warning  anyone who can reach {settings.host} can use this server; set --api-key")
    return "\n".join(
        [
            "",
            *lines,
            "",
            f"Outrider is ready at {url}/v1 (Ctrl-C stops it). Try:",
            "",
            f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\",
            f"    -d {shlex.quote(json.dumps(body | {'max_tokens': 64}))}",
            "",
        ]
    )
