"""A running server against the engine called directly: `python benchmarks/direct.py WORKLOAD [URL]`."""

import math
import statistics
import sys
import time
import uuid
from pathlib import Path

import httpx

from outrider import Engine, SamplingParams
from outrider_cluster.config.settings import DEFAULT_DRAFT, DEFAULT_TARGET
from outrider_services.tools.bench.plan import turn_order
from outrider_services.tools.bench.workload import read_workload
from outrider_services.tools.terminal import print_table

ROUNDS = 24
OPTIONS = {"max_tokens": 64, "temperature": 0, "store": False}


def main(workload: str, url: str = "http://127.0.0.1:8000") -> None:
    engine = Engine(DEFAULT_TARGET, DEFAULT_DRAFT, kv_cache_gb=1)
    client = httpx.Client(base_url=url, timeout=600, trust_env=False)

    def seconds(arm: str, messages: list[dict[str, str]]) -> float:
        options, started = OPTIONS | {"cache_salt": uuid.uuid4().hex}, time.perf_counter()
        if arm == "engine":
            engine.generate([engine.tokenizer.encode_chat(messages)], SamplingParams(**options))
        else:
            client.post(
                "/v1/chat/completions", json=options | {"messages": messages, "stream": True}
            ).raise_for_status()
        return time.perf_counter() - started

    logs = []
    for index, row in enumerate(read_workload(Path(workload))[: 1 + ROUNDS]):
        taken = {arm: seconds(arm, row.fields["messages"]) for arm in turn_order(["engine", "server"], index)}
        logs.append(math.log(taken["server"] / taken["engine"]))
    del logs[0]  # the warm-up
    mean, margin = statistics.mean(logs), 2.07 * statistics.stdev(logs) / len(logs) ** 0.5  # Student's t, at 24 rounds
    ratios = [f"{math.exp(value):.3f}" for value in (mean, mean - margin, mean + margin)]
    print_table(["The server's time over the engine's", "95% low", "95% high"], [ratios])


if __name__ == "__main__":
    main(*sys.argv[1:])
