"""Overloads a server on this machine, with disconnects and swaps: `python benchmarks/soak.py WORKLOAD [URL] [MINUTES]`.

The server needs a learned draft and no API key. Its learning is paused meanwhile; the requests are logged.
The exit status is 1 after any 5xx or restart, a leaked block, or memory that grew in the second half.
"""

import asyncio
import itertools
import os
import random
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
import psutil

from outrider.outputs import BASE_VERSION
from outrider_services.tools.admin_client.client import AdminClient
from outrider_services.tools.bench.workload import read_workload
from outrider_services.tools.terminal import print_table

CLIENTS, CALIBRATION_REQUESTS = 16, 64
LEAVING_SHARE, MEAN_STAY_S = 0.2, 10
WATCH_PERIOD_S, SWAP_PERIOD_S = 5, 30
MAX_GROWTH = 0.02
VARIANTS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"logprobs": True, "top_logprobs": 3},
    {"stop": ["\n\n"], "presence_penalty": 0.5},
    {"response_format": {"type": "json_object"}},
    {"n": 2},
]


class Soak:
    def __init__(self, client: httpx.AsyncClient, admin: AdminClient, workload: Path) -> None:
        self.outcomes: Counter[str] = Counter()
        self.memory: list[int] = []
        self.num_swaps = 0
        self._client = client
        self._admin = admin
        self._rows = itertools.cycle(row for row in read_workload(workload) if "messages" in row.fields)
        self._random = random.Random(0)

    async def measure_capacity(self) -> float:
        async def keep_sending() -> None:
            for _ in range(CALIBRATION_REQUESTS // CLIENTS):
                await self._send(None)

        started = time.monotonic()
        await asyncio.gather(*(keep_sending() for _ in range(CLIENTS)))
        return CALIBRATION_REQUESTS / (time.monotonic() - started)

    async def overload(self, rate: float, seconds: float, versions: list[str]) -> None:
        arrival = time.monotonic()
        end = arrival + seconds
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch(end))
            tasks.create_task(self._swap(end, versions))
            while (arrival := arrival + self._random.expovariate(rate)) < end:
                await asyncio.sleep(arrival - time.monotonic())
                leaves = self._random.random() < LEAVING_SHARE
                tasks.create_task(self._send(self._random.expovariate(1 / MEAN_STAY_S) if leaves else None))

    async def _send(self, stay_seconds: float | None) -> None:
        options = {"max_tokens": 64, "stream": self._random.random() < 0.7} | self._random.choice(VARIANTS)
        try:
            async with asyncio.timeout(stay_seconds):
                response = await self._client.post("/v1/chat/completions", json=next(self._rows).fields | options)
            outcome = str(response.status_code)
            if response.status_code not in (200, 429) or '\ndata: {"error"' in response.text:
                outcome += f" {response.text.strip()[-200:]}"
                print(outcome, file=sys.stderr)
        except TimeoutError:
            outcome = "left"
        except httpx.HTTPError as error:
            outcome = type(error).__name__
        self.outcomes[outcome] += 1

    async def _watch(self, end: float) -> None:
        [target, *_] = await asyncio.to_thread(self._admin.replicas, "target")
        driver = psutil.Process(target["pid"]).parents()[1]  # above the raylet
        while time.monotonic() < end:
            if not (await self._client.get("/health")).is_success:
                self.outcomes["failed health check"] += 1
            self.memory.append(sum(map(resident_bytes, [driver, *driver.children(recursive=True)])))
            await asyncio.sleep(WATCH_PERIOD_S)

    async def _swap(self, end: float, versions: list[str]) -> None:
        while time.monotonic() + SWAP_PERIOD_S < end:
            await asyncio.sleep(SWAP_PERIOD_S)
            version = versions[self.num_swaps % len(versions)]
            await asyncio.to_thread(self._admin.post, "drafts", "pin", version=version)
            await asyncio.to_thread(self._admin.wait_until_serving, 600)
            self.num_swaps += 1


def resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def count_held_blocks(admin: AdminClient) -> int:
    replicas = admin.replicas("target", "draft")
    pools = replicas + [drafter for replica in replicas for drafter in replica.get("drafters", {}).values()]
    return sum(pool["total_blocks"] - pool["free_blocks"] for pool in pools if "total_blocks" in pool)


async def main(workload: str, url: str = "http://127.0.0.1:8000", minutes: str = "30") -> bool:
    admin = AdminClient(url, os.environ.get("OUTRIDER_ADMIN_KEY"))
    if (learned := admin.get("drafts")["active"]) in (None, BASE_VERSION):
        sys.exit("error: the server has no learned draft to swap; make one with `outrider train --data FILE`")
    before = {replica["pid"] for replica in admin.replicas("gateway", "target", "draft")}
    admin.post("learning", paused=True)
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    try:
        async with httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False) as client:
            soak = Soak(client, admin, Path(workload))
            rate = 2 * await soak.measure_capacity()
            print(f"Sending {rate:.2f} requests a second, twice capacity, for {minutes} minutes", file=sys.stderr)
            await soak.overload(rate, float(minutes) * 60, [BASE_VERSION, learned])
    finally:
        admin.post("drafts", "unpin")
        admin.post("learning", paused=False)
    await asyncio.sleep(WATCH_PERIOD_S)  # for the last disconnects to arrive
    size = len(soak.memory) // 6
    sixths = [statistics.median(soak.memory[part * size : (part + 1) * size]) for part in range(6)]
    failures = sum(count for outcome, count in soak.outcomes.items() if outcome not in ("200", "429", "left"))
    restarts = len(before - {replica["pid"] for replica in admin.replicas("gateway", "target", "draft")})
    held, growth = count_held_blocks(admin), sixths[-1] / sixths[2] - 1
    rows = [[f"Requests: {outcome}", str(count)] for outcome, count in sorted(soak.outcomes.items())]
    rows += [["Swaps", str(soak.num_swaps)], ["Restarts", str(restarts)], ["Blocks still held", str(held)]]
    rows += [["Memory in each sixth, MB", " ".join(f"{memory / 1e6:.0f}" for memory in sixths)]]
    print_table(["", ""], [*rows, ["Growth in the second half", f"{growth:+.1%}"]])
    return not (failures or restarts or held or growth > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main(*sys.argv[1:])))
