"""Every drafter of a running server against plain decoding: `python benchmarks/drafters.py WORKLOAD... [options]`.

One greedy client. Each prompt goes to every arm in turn, and the time counts from a reply's first token.
"""

import asyncio
import os
import time
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import httpx
import typer

from outrider_learning.speed_ratio import Work, paired_ratio
from outrider_services.tools.admin_client.client import AdminClient
from outrider_services.tools.bench.plan import turn_order
from outrider_services.tools.bench.stream import Reply, read_reply
from outrider_services.tools.bench.workload import Row, read_workload
from outrider_services.tools.terminal import print_table

SHARED = {"domain": "none"}  # a domain with no draft of its own gets the shared one
# The controller leaves a drafter idle where it would lose, so a fixed chain shows what that would cost.
ARMS: dict[str, Any] = {
    "off": "off",
    "lookup": {"drafter": "lookup"},
    "lookahead": {"drafter": "lookahead"},
    "lookahead, chain of 3": {"drafter": "lookahead", "length": 3},
    "self": {"drafter": "self"},
    "self, chain of 1": {"drafter": "self", "length": 1},
    "medusa": {"drafter": "medusa"},
    "mtp": {"drafter": "mtp"},
    "eagle": {"drafter": "eagle"},
    "model": {"drafter": "model"} | SHARED,
    "model, by domain": {"drafter": "model"},
    "auto": "auto",
}
# The other arms share a prompt's prefix cache, to save time. These would also reuse a drafter's prefill, and must not.
OWN_CACHE = ("model, by domain", "auto")


async def measure(url: str, arms: list[str], rows: list[Row], max_tokens: int) -> dict[str, list[Reply]]:
    replies = defaultdict(list)
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        for index, row in enumerate(rows):
            salt = uuid.uuid4().hex
            for arm in turn_order(arms, index):
                body = row.fields | {"max_tokens": max_tokens, "temperature": 0, "store": False, "stream": True}
                body |= {"speculation": ARMS[arm], "cache_salt": salt + arm * (arm in OWN_CACHE)}
                body |= {"stream_options": {"include_usage": True}}
                async with client.stream("POST", "/v1/chat/completions", json=body) as response:
                    replies[arm].append(await read_reply(response, time.perf_counter))
    return replies


def compare(own: list[Reply], baseline: list[Reply]) -> str:
    def decoding(reply: Reply) -> Work:
        return Work(reply.tokens - 1, reply.last_token_s - reply.first_token_s)

    ratio = paired_ratio([(decoding(one), decoding(other)) for one, other in zip(own, baseline, strict=True)])
    return f"{ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f})" if ratio and ratio.low else "-"


def describe_training(admin: AdminClient, arm: str) -> str:
    promoted = [job for job in admin.get("jobs")["jobs"] if job["state"] == "promoted"]
    name, by_domain = arm.partition(",")[0], arm.endswith("by domain")
    jobs = [job for job in promoted if job["lineage"].partition("/")[:2] == (name, "/" * by_domain)]
    minutes = sum(job["finished"] - job["started"] for job in jobs) / 60
    return f"{sum(job['tokens'] for job in jobs):,} tokens, {minutes:.1f} min" if jobs else "none"


def main(
    workloads: list[Path], url: str = "http://127.0.0.1:8000", last: int = 12, max_tokens: int = 64, only: str = ""
) -> None:
    """It takes each file's last rows. `only` lists arms, with semicolons between them; the first is the baseline."""
    admin = AdminClient(url, os.environ.get("OUTRIDER_ADMIN_KEY"))
    loaded = ["off", "auto", *admin.replicas("target")[0]["drafters"]]
    available = [arm for arm in ARMS if arm.partition(",")[0] in loaded]
    arms = only.split(";") if only else available
    if unknown := [arm for arm in arms if arm not in available]:
        raise typer.BadParameter(f"no arm {unknown[0]!r}; this server has {';'.join(available)}", param_hint="--only")
    baseline = arms[0]
    table, headers = {arm: [arm, describe_training(admin, arm)] for arm in arms}, ["Drafter", "Training"]
    notes = []
    for workload in workloads:
        replies = asyncio.run(measure(url, arms, read_workload(workload)[-last:], max_tokens))
        headers += [f"{workload.stem}: tokens a step", f"Over {baseline}"]
        speeds = {}
        for arm, own in replies.items():
            tokens, steps = (sum(getattr(reply, name) - 1 for reply in own) for name in ("tokens", "steps"))
            table[arm] += [f"{tokens / steps:.2f}", compare(own, replies[baseline])]
            speeds[arm] = tokens / sum(reply.last_token_s - reply.first_token_s for reply in own)
        same = all(len({reply.text for reply in turn}) == 1 for turn in zip(*replies.values(), strict=True))
        verdict = "same" if same else "DIFFERENT"
        notes.append(f"{workload.stem}: {baseline} gave {speeds[baseline]:.1f} tok/s; {verdict} text")
        best = max((arm for arm in arms if arm != "auto"), key=speeds.__getitem__, default="")
        for arm, rival in (("auto", best), ("model, by domain", "model")):
            if {arm, rival} <= replies.keys():
                notes.append(f"  {arm} over {rival}: {compare(replies[arm], replies[rival])}")
        if routed := replies.get("model, by domain"):
            notes.append(
                f"  routed to {' '.join(reply.speculation['draft_version'] for reply in routed if reply.speculation)}"
            )
    print_table(headers, table.values())
    print("\n".join(notes))


if __name__ == "__main__":
    typer.run(main)
