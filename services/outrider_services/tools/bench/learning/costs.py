"""What a training job and a swap cost the requests that run beside them. None of these requests is logged."""

import asyncio
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from rich.console import Console

from outrider.outputs import BASE_VERSION
from outrider_services.tools.admin_client.client import AdminClient
from outrider_services.tools.bench.endpoint import Endpoint, open_client
from outrider_services.tools.bench.figures import summarise
from outrider_services.tools.bench.learning.results import Interference, SwapTiming
from outrider_services.tools.bench.plan import make_plan, turn_order
from outrider_services.tools.bench.runner import (
    FinishedRound,
    LoadRunner,
    RequestSample,
    require_success,
    run_closed_loop,
)
from outrider_services.tools.bench.workload import Row

_MAX_ROUNDS = 40
_SWITCH_DELAY_S = 1  # for the trainer to see that it was paused or resumed
_SWAP_STREAM_REPLIES = 6  # the stream is this many replies long, to outlast a load


async def measure_interference(
    endpoint: Endpoint, admin: AdminClient, console: Console, job: dict[str, Any], rate: float, rows: Sequence[Row]
) -> Interference:
    """Sends the same Poisson arrivals twice a round, with learning paused and running, until the job ends."""
    settings, old = endpoint.settings, admin.get("drafts")["active"]
    load = replace(settings, rate=settings.rate or str(rate), duration=settings.duration or "30")
    arms, rounds = ["paused", "training"], []
    async with open_client(settings.timeout) as client:
        runner = LoadRunner(client, [], rows, lambda: None)
        for index, plan in enumerate(make_plan(replace(load, rounds=str(_MAX_ROUNDS)), len(rows))):
            console.print(f"Training under load: {job['phase'] or job['state']} {job['progress']:.0%}")
            turns = {}
            for name in turn_order(arms, index):
                admin.post("learning", paused=name == "paused")
                await asyncio.sleep(_SWITCH_DELAY_S)
                turns[name] = require_success(await runner.run_turn(endpoint, plan))
            rounds.append(FinishedRound(plan, turns))
            if (job := admin.get("jobs", job["id"]))["state"] not in ("queued", "running"):
                break
    [result] = summarise(rounds, arms)
    # A new draft is faster, which would hide a slowdown.
    [before_swap] = summarise([_served_by(old, finished) for finished in rounds], arms)
    ratio = before_swap.speed_ups["training"]["paused"].decode
    paused, training = result.figures.values()
    return Interference(float(load.rate or 0), len(rounds), paused, training, ratio)


async def measure_swap(endpoint: Endpoint, admin: AdminClient, row: Row) -> SwapTiming | None:
    """Returns None if the stream ended before the swap."""
    settings = replace(endpoint.settings, logprobs=True)  # so that each step comes in a chunk of its own
    body = {"speculation": 4, "max_tokens": _SWAP_STREAM_REPLIES * settings.max_tokens, "ignore_eos": True}
    endpoint = replace(endpoint, settings=settings, arm=replace(endpoint.arm, body=body))
    async with open_client(settings.timeout) as client:
        [without_swap] = require_success(await run_closed_loop(client, endpoint, [row], 1, lambda: None))
        streaming = asyncio.create_task(run_closed_loop(client, endpoint, [row], 1, lambda: None))
        await asyncio.sleep(without_swap.finish_s / 8)
        await asyncio.to_thread(admin.post, "drafts", "pin", version=BASE_VERSION)
        [swapped] = require_success(await streaming)
    admin.post("drafts", "unpin")
    admin.wait_until_serving()
    if _version(swapped) != BASE_VERSION:
        return None
    steps = _step_times(swapped)
    return SwapTiming(statistics.median(steps), max(steps), max(_step_times(without_swap)))


def _version(sample: RequestSample) -> str | None:
    return sample.reply.speculation["draft_version"] if sample.reply and sample.reply.speculation else None


def _served_by(version: str, finished: FinishedRound) -> FinishedRound:
    kept = [all(_version(sample) == version for sample in same) for same in zip(*finished.turns.values(), strict=True)]
    turns = {
        arm: [sample for sample, keep in zip(turn, kept, strict=True) if keep] for arm, turn in finished.turns.items()
    }
    return FinishedRound(finished.plan, turns)


def _step_times(sample: RequestSample) -> list[float]:
    """Returns the times between steps, without the second step, in which the draft prefills the prompt."""
    times = [seconds for seconds, _ in sample.reply.timeline[1:]] if sample.reply else []
    return [later - earlier for earlier, later in pairwise(times)] or [0.0]
