"""The ratio of two speeds, with its interval. The benchmarks, the gate and the gain all use it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np


class Work(NamedTuple):
    """What an arm got done in one round, and how long that took."""

    amount: float
    seconds: float


@dataclass(frozen=True)
class Ratio:
    value: float
    # The 95% confidence interval. One round gives none.
    low: float | None
    high: float | None
    rounds: int


def speed(rounds: Sequence[Work]) -> float | None:
    seconds = sum(work.seconds for work in rounds)
    return sum(work.amount for work in rounds) / seconds if seconds > 0 else None


def paired_ratio(pairs: Sequence[tuple[Work, Work]]) -> Ratio | None:
    """Returns the first arm's pooled speed over the second's, from one pair a round.

    The interval is a jackknife of the log ratio. It leaves out both halves of a round at once,
    so whatever slowed both arms in that round cancels.
    """
    table = np.array([[*arm, *baseline] for arm, baseline in pairs if min(*arm, *baseline) > 0])
    rounds = len(table)
    if rounds == 0:
        return None
    signs = np.array([1, -1, -1, 1])
    totals = table.sum(axis=0)
    value = math.exp(np.log(totals) @ signs)
    if rounds == 1:
        return Ratio(value, None, None, rounds)
    without_each = np.log(totals - table) @ signs
    margin = math.exp(student_t95(rounds - 1) * math.sqrt((rounds - 1) * without_each.var()))
    return Ratio(value, value / margin, value * margin, rounds)


@cache
def student_t95(degrees: int) -> float:
    """Returns the t that Student's distribution exceeds, on either side, 5% of the time."""
    # With t = sqrt(degrees) * tan(angle), the density is proportional to cos(angle) ** (degrees - 1).
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
