"""What the launcher prints."""

import json
import shlex
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from outrider.outputs import BASE_VERSION
from outrider.runner.memory import GIB
from outrider.speculative.registry import HEADS
from outrider_cluster.config.addresses import DEFAULT_URL
from outrider_cluster.config.expectations import suggest_draft
from outrider_cluster.config.resolved import LearningSetup, ResolvedSettings
from outrider_cluster.config.settings import Settings, variable_name
from outrider_cluster.launch.local.port import PortHolder
from outrider_learning.config import DEFAULT_BUSY_SHARE, Storage
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.errors import Unavailable
from outrider_learning.storage.locations import without_credentials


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


def describe_server(
    resolved: ResolvedSettings,
    learning: LearningSetup,
    info: dict[str, Any],
    holder: PortHolder,
    name: str | None,
    logs: str,
) -> str:
    """`name` is the host for the URLs, in place of the address."""
    settings, deployment, url = resolved.settings, Deployment(learning.storage), holder.url(name)
    with suppress(Unavailable):
        deployment.read()
    body = {"model": settings.model_names[0], "messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    key = "" if resolved.access.is_keyless else f' -H "Authorization: Bearer ${variable_name("api_key")}"'
    tls = f" --cacert {shlex.quote(str(settings.ssl_certfile))}" if settings.ssl_certfile else ""
    if name not in (None, settings.host, holder.local_address, "localhost"):  # it may resolve to another machine
        tls += f" --connect-to {shlex.quote('::' + holder.url().partition('://')[2])}"
    learned = "" if info["draft_version"] in (None, BASE_VERSION) else f", learned version {info['draft_version']}"
    place = ", in replicas of its own" if resolved.is_split else ""
    lines = [
        f"  Target   {settings.target}",
        f"  Draft    {', '.join(settings.drafts) or 'none'}{learned}{place}",
        *([f"  Adapters {', '.join(info['adapters'])}"] if info["adapters"] else []),
        f"  Runs on  {info['device']}, {info['backend']} kernels, {info['dtype']}",
        f"  Weights  {info['weights']}" + (f"; the draft's: {info['draft_weights']}" if info["draft_weights"] else ""),
        f"  Context  {info['max_model_len']:,} tokens; the KV cache holds {info['kv_cache_tokens']:,}"
        f" ({info['kv_cache_bytes'] / 1e9:.2f} GB)",
        f"  Logs     {logs}",
        f"  Status   {url}/ in a browser, and {url}/metrics for Prometheus",
        f"  Chat     {_command('chat', url, settings)}",
        *_describe_admin_key(resolved, url),
        *_describe_learning(resolved, learning, deployment.storage),
        *_describe_responses(resolved, deployment.storage),
        *(f"  Left     {line}" for line in deployment.describe_left_behind()),
        *(f"  Note     {notice}" for notice in suggest_draft(settings)),
    ]
    if info["transformers_note"]:
        lines.append(f"  Note     {info['transformers_note']}")
    if info["fallback_reason"]:
        lines.append(f"  Note     the fast kernels are off: {info['fallback_reason']}")
    if resolved.access.is_keyless and not resolved.access.own_names.loopback_only:
        lines.append(f"  Warning  anyone who can reach {settings.host} can use this server (--keyless)")
    return "\n".join(
        [
            "",
            *lines,
            "",
            f"Outrider is ready at {url}/v1 (Ctrl-C stops it). Try:",
            "",
            f"  curl{tls} {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\",
            f"    -d {shlex.quote(json.dumps(body | {'max_tokens': 64}))}",
            "",
        ]
    )


def _command(name: str, url: str, settings: Settings) -> str:
    trust = f"SSL_CERT_FILE={shlex.quote(str(settings.ssl_certfile))} " if settings.ssl_certfile else ""
    return f"{trust}outrider {name}" + ("" if url == DEFAULT_URL else f" --url {shlex.quote(url)}")


def _describe_admin_key(resolved: ResolvedSettings, url: str) -> list[str]:
    if not (key := resolved.stored_key):
        return []
    if key.error:
        return [
            f"  Warning  the admin routes are closed: no key can be kept in {key.path} ({key.error});",
            "           mend that and restart, or give --admin-key",
        ]
    command = _command("train", url, resolved.settings)
    return [
        f"  Admin    the page asks for the key that this prints: cat {shlex.quote(str(key.path))}",
        f"           {command} and the other commands on this machine find it themselves",
    ]


def _stores_responses(resolved: ResolvedSettings) -> bool:
    return resolved.settings.stores_responses or resolved.access.has_key_that_stores_responses


def _describe_responses(resolved: ResolvedSettings, storage: Storage) -> list[str]:
    if not _stores_responses(resolved):
        return []
    place = "Redis" if storage.redis_url else storage.state_dir
    return [f"  Stores   conversations of /v1/responses, in {place}, for {storage.retention_seconds / 86400:g} days"]


def _describe_learning(resolved: ResolvedSettings, learning: LearningSetup, storage: Storage) -> list[str]:
    settings = resolved.settings
    if not settings.learn:
        return [f"  Keeps    nothing {'for learning' if _stores_responses(resolved) else 'of requests'} (--no-learn)"]
    if learning.training is None:
        return ["  Keeps    recent replies, in memory only, to draft from; store: false or --no-learn opts out"]
    access = resolved.access
    places = f"in the Kafka topic {storage.kafka.topic} and " if storage.kafka else ""
    store = without_credentials(storage.store_url)
    share = DEFAULT_BUSY_SHARE if learning.training.busy_share is None else learning.training.busy_share
    when = f"in idle time and up to {100 * share:g}% of busy time" if share else "in idle time"
    lines = [
        f"  Keeps    prompts and replies, to train the draft, {places}in {storage.folder.parent},",
        f"           for {storage.retention_seconds / 86400:g} days and up to {storage.retention_bytes / GIB:.4g} GiB; "
        "store: false or --no-learn opts out, outrider purge erases",
        f"  Trains   {when}, within {learning.training.memory_bytes / GIB:.1f} GiB; drafts go to {store}",
    ]
    if learning.bases.keys() & HEADS:
        lines.append(
            f"           with up to {storage.features_bytes / GIB:.4g} GiB of requests' hidden states, for the heads"
        )
    if access.consenting != access.names:
        count = f"{len(access.consenting)} of {len(access.names)} tenants"
        lines.append(f"           on {count}: 'learn: true' in the keys file opts one in")
    return lines
