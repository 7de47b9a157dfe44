"""Puts the arms under load, one at a time."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import httpx

from outrider_services.tools.bench.endpoint import Endpoint, fresh_salt
from outrider_services.tools.bench.plan import Load, PlannedRequest, PlannedRound, turn_order
from outrider_services.tools.bench.stream import Reply, ReplyError
from outrider_services.tools.bench.workload import Row
from outrider_services.tools.errors import CommandError
from outrider_services.tools.http_helpers import describe_failure


@dataclass(frozen=True)
class RequestSample:
    """One request to one arm. It has either a reply or an error; times count from the start of the turn."""

    request: PlannedRequest
    row: Row
    arrival_s: float
    finish_s: float
    reply: Reply | None
    error: str | None = None


@dataclass(frozen=True)
class FinishedRound:
    plan: PlannedRound
    # By arm, in the order that they ran. Each list is in the order of the plan's requests.
    turns: dict[str, list[RequestSample]]


@dataclass(frozen=True)
class LoadRunner:
    client: httpx.AsyncClient
    endpoints: Sequence[Endpoint]
    rows: Sequence[Row]
    on_sample: Callable[[], None]

    async def run_round(self, index: int, plan: PlannedRound) -> FinishedRound:
        """Rounds must run in order, after a warm-up in the order of the arms."""
        turns, previous = {}, turn_order(self.endpoints, max(0, index - 1))[-1]
        for endpoint in turn_order(self.endpoints, index):
            if endpoint.arm.url != previous.arm.url:
                # A server that still polls for its next request would take cores from this one.
                await asyncio.sleep(endpoint.settings.pause)
            turns[endpoint.arm.name], previous = await self.run_turn(endpoint, plan), endpoint
        return FinishedRound(plan, turns)

    async def run_turn(self, endpoint: Endpoint, plan: PlannedRound) -> list[RequestSample]:
        salt, start = fresh_salt(), time.perf_counter()
        samples: list[RequestSample] = []

        async def send(request: PlannedRequest) -> None:
            # Counting from the scheduled arrival keeps a late sender from hiding a queue.
            arrival = time.perf_counter() if request.arrival is None else start + request.arrival
            lap, index = divmod(request.number, len(self.rows))
            row, reply, error = self.rows[index], None, None
            try:
                # A row that comes twice in one turn must not find its own prompt cached.
                reply = await endpoint.complete(self.client, row, f"{salt}-{lap}", request.number, arrival)
            except (httpx.HTTPError, ReplyError) as failure:
                error = describe_failure(failure, endpoint.arm.key)
            samples.append(RequestSample(request, row, arrival - start, time.perf_counter() - start, reply, error))
            self.on_sample()

        async def send_in_sequence(requests: Iterator[PlannedRequest]) -> None:
            for request in requests:
                await send(request)

        async with asyncio.TaskGroup() as tasks:
            if plan.clients:
                waiting = iter(plan.requests)
                for _ in range(plan.clients):
                    tasks.create_task(send_in_sequence(waiting))
            else:
                for request in plan.requests:
                    await asyncio.sleep(start + (request.arrival or 0.0) - time.perf_counter())
                    tasks.create_task(send(request))
        return sorted(samples, key=lambda sample: sample.request.number)


async def run_closed_loop(
    client: httpx.AsyncClient, endpoint: Endpoint, rows: Sequence[Row], clients: int, on_sample: Callable[[], None]
) -> list[RequestSample]:
    """Sends each row once, from this many concurrent clients."""
    load = Load(clients)
    plan = PlannedRound((load,), tuple(PlannedRequest(number, load) for number in range(len(rows))))
    return await LoadRunner(client, [endpoint], rows, on_sample).run_turn(endpoint, plan)


def require_success(samples: list[RequestSample]) -> list[RequestSample]:
    if failed := next((sample for sample in samples if sample.error), None):
        raise CommandError(f"the request on line {failed.row.line} failed: {failed.error}")
    return samples
