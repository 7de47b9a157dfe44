"""The metrics that are derived from /admin/status, so that the two can never disagree."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from prometheus_client import Metric

from outrider.speculative.goodput.stats import Fallback
from outrider_services.gateway.metrics import learning

Entry: TypeAlias = Mapping[str, Any]
_LENGTH_BOUNDS = (0, 1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class MetricDefinition:
    name: str
    kind: Literal["counter", "gauge"]
    text: str
    # A dotted path into a status entry, or a function of it. The value has a level of keys or indices for each label.
    source: str | Callable[[Entry], Any]
    labels: tuple[str, ...] = ()


def _fallbacks(target: Entry) -> dict[str, dict[str, int]]:
    counted = target["controller"]["fallbacks"]
    return {name: dict.fromkeys(Fallback, 0) | counted.get(name, {}) for name in target["drafters"]}


def _draft_version(replica: Entry) -> dict[str, dict[str, int]]:
    return {replica["role"]: {replica["draft_version"]: 1}} if replica["draft_version"] else {}


def _device(replica: Entry) -> dict[str, dict[str, dict[str, int]]]:
    return {replica["role"]: {replica["device"]: {replica["backend"]: 1}}}


def _has_error(path: str) -> Callable[[Entry], int | None]:
    parent, _, key = path.rpartition(".")
    return lambda entry: int(bool(found[key])) if key in (found := _look_up(entry, parent) or {}) else None


def _error(replica: Entry) -> dict[str, int]:
    return {replica["role"]: int(bool(replica.get("error")))}


def _cache_use(replica: Entry) -> float:
    return float(1 - replica["free_blocks"] / replica["total_blocks"])


D = MetricDefinition
_EVERY_REPLICA = [
    D("replica_up", "gauge", "1 for each replica that answered", lambda entry: {entry["role"]: 1}, ("role",)),
    D("replica_error", "gauge", "1 while its status shows an error, such as a bad keys file", _error, ("role",)),
]
_RUNS_A_MODEL = [
    D("device_info", "gauge", "Where a replica's model runs", _device, ("role", "device", "kernels")),
    D("figures_age_seconds", "gauge", "Since the model's thread published its figures", "age_seconds"),
    D("draft_info", "gauge", "The draft version that a replica uses", _draft_version, ("role", "version")),
    D("draft_swaps", "counter", "Draft versions swapped in", "draft_swaps"),
    D("draft_error", "gauge", "1 while it cannot follow the registry", _has_error("draft_error")),
]
DEFINITIONS = {
    "gateway": [
        *_EVERY_REPLICA,
        D("gateway_requests", "gauge", "Prompts running or queued", "requests"),
        D("gateway_max_requests", "gauge", "The most that it takes", "max_requests"),
        D("resumed_requests", "counter", "Requests moved from a target that died", "resumed_requests"),
    ],
    "target": [
        *_EVERY_REPLICA,
        D("requests_running", "gauge", "Requests in the batch", "running"),
        D("requests_waiting", "gauge", "Requests waiting for room", "waiting"),
        D("queued_tokens", "gauge", "Prompt tokens not yet computed", "queued_tokens"),
        D("kv_cache_usage_ratio", "gauge", "The share of blocks that requests hold", _cache_use),
        D("preemptions", "counter", "Requests that had to give up their blocks", "preemptions"),
        D("prompt_tokens", "counter", "Tokens of prompts", "prompt_tokens"),
        D("prefix_cache_queries", "counter", "Prompt tokens of the requests that started", "prefix_cache_queries"),
        D("prefix_cache_hits", "counter", "Those of them that the cache held", "prefix_cache_hits"),
        D("generation_tokens", "counter", "Tokens emitted", "completion_tokens"),
        D("request_steps", "counter", "Passes that emitted a token, once for each request", "steps"),
        D("spec_decode_num_drafts", "counter", "Those of them that verified draft tokens", "drafts"),
        D("spec_decode_num_draft_tokens", "counter", "Draft tokens verified", "drafted"),
        D("spec_decode_num_accepted_tokens", "counter", "Draft tokens accepted", "accepted"),
        D("spec_decode_num_draft_tokens_per_pos", "counter", "Drafts this deep", "drafted_by_position", ("position",)),
        D(
            "spec_decode_num_accepted_tokens_per_pos",
            "counter",
            "Drafts accepted this deep",
            "accepted_by_position",
            ("position",),
        ),
        D("predicted_goodput", "gauge", "Tokens a second that the controller expected", "controller.predicted_goodput"),
        D("measured_goodput", "gauge", "Tokens a second in the same steps", "controller.measured_goodput"),
        D("step_seconds", "counter", "Time in steps", "controller.seconds", ("phase",)),
        D("plain_seconds", "counter", "Estimated time for the same tokens, unspeculated", "controller.plain_seconds"),
        D("fallbacks", "counter", "Steps that a request went without a drafter", _fallbacks, ("drafter", "reason")),
        D("speculation_enabled", "gauge", "0 while it is switched off", "speculation"),
        D("draft_available", "gauge", "1 while its draft replica answers in time", "drafters.model.available"),
        D("draft_missed_deadlines", "counter", "Calls that it gave up on", "drafters.model.missed_deadlines"),
        D("query_log_records", "counter", "Records that the log has acknowledged", "query_log.logged"),
        D("query_log_dropped", "counter", "Records lost for lack of room", "query_log.dropped"),
        D("query_log_queued", "gauge", "Records waiting for the log", "query_log.queued"),
        D("query_log_error", "gauge", "1 while the log cannot be written", _has_error("query_log.error")),
        D("feature_log_dropped", "counter", "Requests whose hidden states found no room", "feature_log.dropped"),
        D("feature_log_error", "gauge", "1 while hidden states cannot be stored", _has_error("feature_log.error")),
        *_RUNS_A_MODEL,
    ],
    "draft": [
        *_EVERY_REPLICA,
        D("draft_busy_seconds", "counter", "Time spent on calls that a target waits for", "busy_seconds"),
        *_RUNS_A_MODEL,
    ],
    "trainer": [
        *_EVERY_REPLICA,
        D("trainer_activity", "gauge", "1 for what it is doing", lambda entry: {entry["activity"]: 1}, ("activity",)),
        D("consumer_lag", "gauge", "Records in the log that it has not read", "intake.lag"),
        D("buffer_records", "gauge", "Records in the replay buffer", "buffer.records"),
    ],
    "learning": [
        D("learning_enabled", "gauge", "1 if this server trains", "enabled"),
        D("learning_paused", "gauge", "1 while training is paused", "paused"),
        D("registry_error", "gauge", "1 while the registry cannot be read", _has_error("error")),
        D(
            "active_draft",
            "gauge",
            "The version that should serve",
            lambda entry: _as_label(entry, "active"),
            ("version",),
        ),
        D(
            "rolled_back_draft",
            "gauge",
            "1 for each version that was rolled back",
            lambda entry: dict.fromkeys(entry.get("rolled_back", ()), 1),
            ("version",),
        ),
        D("jobs", "counter", "Training jobs that have ended", "job_outcomes", ("outcome",)),
        D("training_seconds", "counter", "Time in which jobs were allowed to run", "gain.training.seconds"),
        D("training_loss", "gauge", "At the end of the last job", learning.loss, ("lineage",)),
        D("gate_acceptance", "gauge", "Held out, in the last job", learning.gate_acceptance, ("lineage", "draft")),
        D("gate_speed", "gauge", "The last job's replayed speed over its parent's", learning.gate_speed, ("lineage",)),
        D("gate_speed_interval", "gauge", "That ratio's bounds", learning.gate_speed_interval, ("lineage", "bound")),
        D("gain", "gauge", "Replayed speed over a baseline's", learning.gain, ("domain", "baseline")),
        D("gain_interval", "gauge", "The gain's 95% bounds", learning.gain_interval, ("domain", "baseline", "bound")),
    ],
}


def read_metrics(status: Entry) -> Iterator[Metric]:
    """Yields a metric family for each replica and definition. The caller merges those of one name."""
    entries = [(entry, {"replica": entry.get("replica", "")}) for entry in status["replicas"]]
    if summary := status["learning"]:
        # Every gateway repeats these. The label lets a query count them once, and keep two models' apart.
        entries.append((summary | {"role": "learning"}, {"registry": summary.get("namespace", "")}))
    for entry, owner in entries:
        for definition in DEFINITIONS[entry["role"]]:
            source = definition.source
            family = Metric(f"outrider_{definition.name}", definition.text, definition.kind)
            name = family.name + ("_total" if definition.kind == "counter" else "")
            values = source(entry) if callable(source) else _look_up(entry, source)
            for labels, value in _flatten(values, definition.labels):
                family.add_sample(name, owner | labels, value)
            yield family
        if entry["role"] == "target":
            yield _chosen_lengths(entry["controller"]["lengths"], owner)


def _chosen_lengths(lengths: Mapping[str, int], labels: dict[str, str]) -> Metric:
    family = Metric("outrider_speculation_length", "Draft tokens verified for a request in a step", "histogram")
    for bound in (*map(str, _LENGTH_BOUNDS), "+Inf"):
        count = sum(count for length, count in lengths.items() if int(length) <= float(bound))
        family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, count)
    family.add_sample(f"{family.name}_count", labels, sum(lengths.values()))
    family.add_sample(f"{family.name}_sum", labels, sum(int(length) * count for length, count in lengths.items()))
    return family


def _as_label(entry: Entry, key: str) -> dict[str, int]:
    return {entry[key]: 1} if entry.get(key) else {}


def _look_up(entry: Any, path: str) -> Any:
    for key in filter(None, path.split(".")):
        entry = (entry or {}).get(key)
    return entry


def _flatten(values: Any, labels: tuple[str, ...]) -> Iterator[tuple[dict[str, str], float]]:
    if values is None:
        return
    if not labels:
        yield {}, float(values)
        return
    for key, inner in enumerate(values) if isinstance(values, list) else values.items():
        for rest, value in _flatten(inner, labels[1:]):
            yield {labels[0]: str(key)} | rest, value
