"""The plan of a run: which rows go out in which round, and when. Every arm gets the same plan."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, islice
from typing import TypeVar

from outrider_services.tools.bench.settings import Settings
from outrider_services.tools.errors import CommandError

Number = TypeVar("Number", int, float)
Item = TypeVar("Item")

_MIN_ROUNDS = 3
_LONE_CLIENT_ROUNDS = 12
_MAX_REQUESTS = 1_000_000


@dataclass(frozen=True)
class Load:
    """A number of closed-loop clients, or one stage of Poisson arrivals."""

    clients: int | None = None
    rate: float | None = None
    # A stage's bounds, in seconds from the start of a turn.
    start: float = 0.0
    end: float = 0.0

    @property
    def label(self) -> str:
        if self.clients:
            return f"{self.clients} client{'s' * (self.clients > 1)}"
        return f"{self.rate:g}/s from {self.start:g} s" if self.rate else "whole ramp"


@dataclass(frozen=True)
class PlannedRequest:
    # Counts through the whole plan. Past the workload's last row, the rows start again.
    number: int
    load: Load
    arrival: float | None = None


@dataclass(frozen=True)
class PlannedRound:
    loads: tuple[Load, ...]
    requests: tuple[PlannedRequest, ...]

    @property
    def clients(self) -> int | None:
        return self.loads[0].clients


def make_plan(settings: Settings, num_rows: int) -> list[PlannedRound]:
    if settings.rate is None:
        if settings.duration is not None:
            raise CommandError("--duration goes with --rate; --rounds sets the length of a closed-loop run")
        return _closed_loop(settings, num_rows)
    if settings.concurrency is not None or settings.per_client is not None:
        raise CommandError("--rate cannot be combined with --concurrency or --per-client")
    return _poisson(settings, parse_numbers(settings.rate, float, "--rate"))


def turn_order(arms: Sequence[Item], round_index: int) -> list[Item]:
    first = round_index % len(arms)
    return [*arms[first:], *arms[:first]]


def _closed_loop(settings: Settings, num_rows: int) -> list[PlannedRound]:
    levels = parse_numbers(settings.concurrency or "1", int, "--concurrency")
    if len(set(levels)) < len(levels):
        raise CommandError("--concurrency lists a level twice; --rounds repeats a level")
    # A client's second request is what makes the loop closed. A lone client has nobody to overlap with.
    sizes = [clients * (settings.per_client or min(clients, 2)) for clients in levels]
    if settings.rounds is not None:
        rounds = _one_for_each(settings.rounds, int, "--rounds", len(levels))
    elif settings.limit is not None and len(levels) == 1:
        rounds = [max(1, num_rows // sizes[0])]
    else:
        rounds = [max(_MIN_ROUNDS, _LONE_CLIENT_ROUNDS // clients) for clients in levels]
    _check_size(sum(size * repeats for size, repeats in zip(sizes, rounds, strict=True)))
    numbers = count()
    return [
        PlannedRound((load,), tuple(PlannedRequest(number, load) for number in islice(numbers, size)))
        for load, size, repeats in zip(map(Load, levels), sizes, rounds, strict=True)
        for _ in range(repeats)
    ]


def _poisson(settings: Settings, rates: list[float]) -> list[PlannedRound]:
    durations = _one_for_each(settings.duration or "60", float, "--duration", len(rates))
    (rounds,) = _one_for_each(settings.rounds or str(_MIN_ROUNDS), int, "--rounds", 1)
    _check_size(rounds * sum(rate * seconds for rate, seconds in zip(rates, durations, strict=True)))
    bounds = [0.0, *accumulate(durations)]
    stages = tuple(Load(rate=rate, start=bounds[index], end=bounds[index + 1]) for index, rate in enumerate(rates))
    generator, numbers = random.Random(settings.seed), count()
    plan = []
    for _ in range(rounds):
        requests = []
        for stage, rate in zip(stages, rates, strict=True):
            # Exponential gaps are memoryless, so each stage may start its own clock.
            arrival = stage.start
            while (arrival := arrival + generator.expovariate(rate)) < stage.end:
                requests.append(PlannedRequest(next(numbers), stage, arrival))
        if requests:
            plan.append(PlannedRound(stages, tuple(requests)))
    if not plan:
        raise CommandError("no request arrives in so short a time; raise --rate or --duration")
    return plan


def _check_size(num_requests: float) -> None:
    if num_requests > _MAX_REQUESTS:
        raise CommandError(f"this load is more than {_MAX_REQUESTS:,} requests an arm; lower it, or --rounds")


def parse_numbers(text: str, kind: Callable[[str], Number], option: str) -> list[Number]:
    try:
        values = [kind(item) for item in text.split(",")]
        if all(0 < value < math.inf for value in values):
            return values
    except ValueError:
        pass
    noun = "whole numbers" if kind is int else "numbers"
    raise CommandError(f"{option} takes positive {noun} with commas between them, not {text!r}")


def _one_for_each(text: str, kind: Callable[[str], Number], option: str, length: int) -> list[Number]:
    values = parse_numbers(text, kind, option)
    if len(values) not in (1, length):
        raise CommandError(f"{option} takes one number{f' or {length}' * (length > 1)} here, not {len(values)}")
    return values * (length // len(values))
