"""All that a state holds, as plain data. A release lists the state that it wrote, and the tests list it again."""

import hashlib
import json
from dataclasses import asdict

from outrider_cluster.config.resolved import resolve_for_this_machine
from outrider_cluster.config.settings import Settings
from outrider_learning.deployment.backends import LoadedRecord, open_local_backend
from outrider_learning.log.record import decode
from outrider_learning.log.sqlite import SqliteLog
from outrider_learning.registry.registry import Registry
from outrider_learning.storage.fingerprint import inspect_model
from outrider_learning.storage.hidden_states import FeatureStore
from outrider_learning.storage.replay_buffer import ReplayBuffer

# Each is answered by another of the learned drafts. The last has no domain, so its wording must route it.
PROBES = {
    "model": ("Once upon", {"drafter": "model", "length": 1}),
    "eagle": ("Once upon", {"drafter": "eagle", "length": 1}),
    "model/sql": ("Tables of mine in one query", {"drafter": "model", "length": 1}),
}
_ALL = 10_000


def open_storage(root):
    """Returns the storage that `outrider serve` would use. Retention is a century, so no record expires."""
    drafts = (str(root / "draft"), "eagle")
    settings = Settings(target=str(root / "target"), draft=drafts, state_dir=root / "state", retention_days=36500)
    return resolve_for_this_machine(settings, loopback_only=True).find_learning(inspect_model(root / "target")).storage


def take_inventory(storage):
    buffer, registry, shards = ReplayBuffer(storage), Registry(storage), FeatureStore(storage)
    logged = [decode(payload) for payload in SqliteLog(storage).read()]
    trained_on, held_out = (list(map(decode, rows)) for rows in (buffer.replay(1e12, _ALL), buffer.held_out(_ALL)))
    state, contents = registry.read(), buffer.contents()
    inventory = {
        "namespace": storage.namespace,
        "log": {record.id: _describe(record) for record in logged},
        "buffer": {record.id: _describe(record) for record in trained_on},
        "held_out": {record.id: _describe(record) for record in held_out},
        "counts": {name: asdict(contents)[name] for name in ("records", "held_out", "tenants", "domains")},
        "shards": {
            record.id: _digest_trace(shards.read(record)) for record in shards.select(logged + trained_on + held_out)
        },
        "drafts": state.drafts.model_dump(),
        "jobs": [job.model_dump() for job in state.jobs],
        "manifests": [version.model_dump() for version in registry.store.read_manifests()],
        "decisions": registry.store.read_decisions(of_anyone=True).model_dump(),
        # Release 7a5ff5d listed purges in the registry and in files. Later ones keep them in the deployment's record.
        "purges": registry.store.read_purges() if state.drafts.purges else _read_record(storage).purges,
    }
    return json.loads(json.dumps(inventory))


def probe(rig):
    answers = {}
    for lineage, (prompt, speculation) in PROBES.items():
        reply = rig.complete(prompt, max_tokens=24, store=False, speculation=speculation)
        report = {name: reply.speculation[name] for name in ("draft_version", "drafted", "accepted")}
        answers[lineage] = {"text": reply.choices[0].text, **report}
    return answers


def _read_record(storage):
    return LoadedRecord(open_local_backend(storage)).record


def _describe(record):
    trace = record.trace
    fields = [record.created, record.fingerprint, record.tenant, record.prompt_digest.hex(), record.has_features]
    return [*fields, trace.temperature, trace.draft_version, trace.domain, _digest_trace(trace)]


def _digest_trace(trace):
    layers = sorted(trace.features.by_layer.items()) if trace.features else []
    arrays = [trace.tokens, trace.top_ids, trace.top_logprobs, trace.verdicts, *(rows for _, rows in layers)]
    return hashlib.sha256(json.dumps([array.tolist() for array in arrays]).encode()).hexdigest()[:16]
