"""Chooses which of several drafters that cost time serves each request in a step.

They mostly propose the same tokens, so a second one adds little, and a cheap one that goes first hides how deep a
better one would get. So each is valued as if it were alone, on a chain.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from outrider.core.batch import Floats, Ints
from outrider.speculative.goodput.budget import StepBudget
from outrider.speculative.goodput.cost_model import CostModel

_MAX_DEPTH = 12


class Competitor(NamedTuple):
    cost: CostModel
    indices: Ints  # of the adaptive requests that it can serve, in the step
    acceptance_rates: Floats
    prefill_seconds: Floats  # for each token that the request has left


class _ExpectedGain(NamedTuple):
    """What one drafter is expected to bring, at its best chain length, in tokens a step."""

    gains: Floats  # [requests]: less the cost of the request's own batch tokens and prefill
    overhead: float  # of calling the drafter, however many requests it serves


def select_drafters(
    budget: StepBudget, competitors: Mapping[str, Competitor], num_requests: int, node_cost: float
) -> tuple[list[str], dict[str, Ints]]:
    """Returns the order to ask the drafters in, and the requests that each one wins. The last winner counts."""
    expected = {name: _estimate_gain(budget, each, num_requests, node_cost) for name, each in competitors.items()}
    ranking = sorted(expected, key=lambda name: expected[name].overhead - expected[name].gains.sum())
    best, won = np.zeros(num_requests), {}
    for name in ranking:
        lead = expected[name].gains - best
        if lead.clip(0).sum() > expected[name].overhead:
            best += lead.clip(0)
            won[name] = np.flatnonzero(lead > 0)
    # The best winner goes last, so that it can stand in for one that gives nothing.
    return [*reversed(won), *(name for name in ranking if name not in won)], won


def _estimate_gain(budget: StepBudget, competitor: Competitor, num_requests: int, node_cost: float) -> _ExpectedGain:
    cost, indices, price = competitor.cost, competitor.indices, budget.tokens_per_second
    acceptance_rates, prefill = np.zeros((2, num_requests, 1))
    acceptance_rates[indices, 0], prefill[indices, 0] = competitor.acceptance_rates, competitor.prefill_seconds
    pass_seconds = cost.predict_curve(1, len(indices), budget.context)
    node_cost += price * (pass_seconds[-1] - pass_seconds[0]) / len(indices)
    depths = np.arange(1, 1 + (cost.parallel_levels or _MAX_DEPTH))
    accepted, num_passes = acceptance_rates**depths, np.ones_like(depths) if cost.parallel_levels else depths
    gains = (accepted - node_cost).clip(0).cumsum(1) - price * prefill * (1 + accepted.cumsum(1))
    gains, overheads = gains.clip(0), price * (cost.per_call + pass_seconds[0] * num_passes)
    depth = int((gains.sum(0) - overheads).argmax())
    return _ExpectedGain(gains[:, depth], float(overheads[depth]))
