"""Records the default target's replies to the workloads once, so that learning can be tuned and measured offline.

    python benchmarks/recordings.py WORKLOADS RECORDINGS

WORKLOADS is a folder with the files that docs/benchmarks.md lists. Each set is written as NAME.jsonl, with its prompts,
and NAME.pkl, with its traces. NAME.features.pkl has the hidden states too.
"""

import hashlib
import json
import pickle
import sys
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from outrider import Engine, SamplingParams
from outrider.trace import Trace

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_TOKENS, LONG_TOKENS, RUNNING = 64, 2000, 32
UNSEEN_ONE_IN = 6  # of the schemas
LONG_PROMPTS = (
    "Write a long story about a lighthouse keeper.",
    "Write a detailed tutorial on relational database design, with many SQL examples.",
    "Write a complete Python library for parsing and evaluating arithmetic expressions, with tests.",
)

Chat = list[dict[str, Any]]


def read_schema(chat: Chat) -> str:
    return str(chat[-1]["content"]).partition("\n\nWrite")[0]


def split_workloads(folder: Path) -> dict[str, list[Chat]]:
    def read(name: str) -> list[Chat]:
        chats = [json.loads(line)["messages"] for line in (folder / f"{name}.jsonl").read_bytes().splitlines()]
        return list({chat[-1]["content"]: chat for chat in chats}.values())

    def is_unseen(chat: Chat) -> bool:
        return hashlib.sha256(read_schema(chat).encode()).digest()[0] % UNSEEN_ONE_IN == 0

    sql, math = [chat for chat in read("sql") if not is_unseen(chat)], read("math")
    learned = set(map(read_schema, sql[:500]))
    return {
        "sql": sql[:500],
        "sql-test": [chat for chat in sql[500:] if read_schema(chat) in learned][:48],
        "sql-unseen": list(filter(is_unseen, read("sql")))[:40],
        "math": math[:300],
        "math-test": math[300:340],
        "code-test": read("code")[:24],
        "mixed-test": read("mixed")[:24],
        "long": [[{"role": "user", "content": prompt}] for prompt in LONG_PROMPTS],
    }


def record(engine: Engine, name: str, chats: list[Chat]) -> list[Trace]:
    """Sorted prompts share more of their prefixes. A long greedy reply would loop, so those are sampled."""
    waiting = deque(sorted(range(len(chats)), key=lambda index: chats[index][-1]["content"]))
    traces: dict[int, Trace] = {}
    while waiting or engine.has_work:
        if waiting and len(chats) - len(waiting) - len(traces) < RUNNING:
            index = waiting.popleft()
            params = SamplingParams(max_tokens=MAX_TOKENS, temperature=0, speculation="off")
            if name == "long":
                params = replace(params, max_tokens=LONG_TOKENS, min_tokens=LONG_TOKENS, temperature=0.7, seed=index)
            prompt = engine.tokenizer.encode_chat(chats[index])
            engine.add_request(prompt, params, request_id=str(index), trace=True, features=name.startswith("sql"))
        traces |= {int(output.request_id): output.trace for output in engine.step() if output.trace}
    return [traces[index] for index in range(len(chats))]


def load(folder: Path, name: str, *, with_features: bool) -> list[Trace]:
    with (folder / f"{name}{'.features' * with_features}.pkl").open("rb") as file:
        traces: list[Trace] = pickle.load(file)
    return traces


def main(workloads: Path, folder: Path) -> None:
    engine = Engine(TARGET, ["eagle", "mtp"], kv_cache_gb=4)
    folder.mkdir(parents=True, exist_ok=True)
    for name, chats in split_workloads(workloads).items():
        if (folder / f"{name}.pkl").exists():
            continue
        print(f"Recording {len(chats)} requests of {name}", flush=True)
        traces = record(engine, name, chats)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
        if traces[0].features:
            (folder / f"{name}.features.pkl").write_bytes(pickle.dumps(traces))
        (folder / f"{name}.pkl").write_bytes(pickle.dumps([replace(trace, features=None) for trace in traces]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
