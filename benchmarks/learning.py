"""Measures what a server learns from recorded traffic, by replaying other recorded requests through its drafts.

    outrider serve --state-dir STATE        # in another terminal, with an empty folder
    python benchmarks/learning.py RECORDINGS STATE --learn sql --after 128,500 --measure sql-test,code-test

The recordings of benchmarks/recordings.py go into the server's query log as if it had just served them. From there on
all is the server's own work: its jobs, its gate and its gain. The first set of --measure is replayed after each job,
and the others after the last. Each of their requests sees the memory of all learned replies, and of no other.
"""

import argparse
import json
import time
import uuid
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from recordings import load

from outrider.core.scope import name_scope, salt_digest_of
from outrider.kernels.select import choose_backend
from outrider.models.tensor_files import FLOAT_TYPES
from outrider.speculative.registry import HEADS, main_drafter
from outrider.trace import Trace
from outrider_cluster.config.loading import load_settings
from outrider_cluster.config.resolved import resolve_for_this_machine
from outrider_learning.costs import Costs
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.log.backends import open_sink
from outrider_learning.log.record import Record, decode, digest_prompt
from outrider_learning.replay.gain import GainReplay
from outrider_learning.replay.replayer import Replayer, Weights
from outrider_learning.storage.fingerprint import inspect_model
from outrider_learning.storage.hidden_states import FeatureStore, cut_to_features
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.training.recipes import open_recipe
from outrider_services.gateway.auth import DEFAULT_TENANT
from outrider_services.tools.admin_client.client import AdminClient
from outrider_services.tools.admin_client.display import format_speed_up
from outrider_services.tools.admin_client.waiting import follow_job
from outrider_services.tools.bench.gain_plot import draw_gain

SALT_DIGEST = salt_digest_of(name_scope(DEFAULT_TENANT, None))


class Experiment:
    def __init__(self, arguments: argparse.Namespace) -> None:
        flags = {"state_dir": arguments.state} | ({"draft": arguments.draft} if arguments.draft else {})
        resolved = resolve_for_this_machine(load_settings(flags), loopback_only=True)
        setup = resolved.find_learning(inspect_model(Path(resolved.target)))
        self._admin, self._recordings = AdminClient(arguments.url, None), arguments.recordings
        self._deployment, runtime = Deployment(setup.storage), setup.training.runtime
        self._drafter = main_drafter(runtime.bases)
        backend = choose_backend(runtime.engine_config, FLOAT_TYPES[runtime.target_dtype])
        self._replayed = open_recipe(self._drafter, backend, setup.storage, setup.training).for_replay()
        self._logged = list(map(decode, ReplayBuffer(self._deployment.storage).newest_first()))

    def load(self, name: str) -> list[Trace]:
        return load(self._recordings, name, with_features=self._drafter in HEADS)

    def learn(self, traces: list[Trace]) -> None:
        """Logs those that the server does not have yet, so that a run can be continued, and runs a job."""
        if not (traces := traces[len(self._logged) :]):
            return
        admin, storage = self._admin, self._deployment.storage
        admin.post("learning", paused=True)
        records = list(map(self._make_record, traces))
        for record in (record for record in records if record.has_features):
            FeatureStore(storage).write(record)
        self._logged += (records := [replace(each, trace=replace(each.trace, features=None)) for each in records])
        open_sink(storage).append(records)
        job = admin.post("jobs")
        admin.post("learning", paused=False)
        job = follow_job(admin, job)
        print(f"{len(self._logged)} requests: {job['state']} in {job['seconds']:.0f} s: {job['reason']}")
        if (gain := admin.get("gain"))["current"]:
            print(f"  /admin/gain: {describe(gain)}", flush=True)

    def measure(self, name: str) -> dict[str, Any]:
        registry = self._deployment.registry()
        drafts, status = registry.read().drafts, self._admin.get("status")
        controller = next(each["controller"] for each in status["replicas"] if each["role"] == "target")
        traces = (cut_to_features(trace) if trace.features else trace for trace in self.load(name))
        records, version = list(map(self._make_record, traces)), drafts.find(drafts.active(self._drafter))
        replayer, weights = Replayer(self._replayed, Costs.read(controller), self._logged), {}
        with ExitStack() as stack:
            if version:
                folder = stack.enter_context(registry.store.fetch(version, self._deployment.storage.downloads))
                weights[self._drafter] = Weights(version.version, folder, version.tenants)
            replay = GainReplay(replayer, weights, records)
        figures = replay.summarize(records).model_dump() | {"set": name, "requests": len(self._logged)}
        print(f"  {name}: {describe(figures)}", flush=True)
        return figures

    def _make_record(self, trace: Trace) -> Record:
        trace, fingerprint = replace(trace, salt_digest=SALT_DIGEST), self._deployment.storage.target_fingerprint
        labels = fingerprint, DEFAULT_TENANT, digest_prompt(trace)
        return Record(uuid.uuid4().hex, time.time(), *labels, trace, has_features=trace.features is not None)


def describe(figures: dict[str, Any]) -> str:
    ratios = ", ".join(f"{name} {format_speed_up(figures, name)}" for name in figures["intervals"])
    return f"{ratios}; {figures['tokens_per_step']:.2f} tokens a step on {figures['prompts']} prompts"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("state", help="the server's state folder")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--draft", help="the server's, if it is not the default")
    parser.add_argument("--learn", required=True, help="the set to learn from")
    parser.add_argument("--after", required=True, help="the request counts after which a job runs")
    parser.add_argument("--measure", required=True, help="the sets to replay")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()

    experiment, (first, *others), curve = Experiment(arguments), arguments.measure.split(","), []
    traces, counts = experiment.load(arguments.learn), list(map(int, arguments.after.split(",")))
    for count in counts:
        experiment.learn(traces[:count])
        curve.append(experiment.measure(first))
    results = [*curve, *map(experiment.measure, others)]
    if arguments.plot:
        draw_gain(curve, arguments.plot)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
