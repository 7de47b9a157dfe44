"""Chooses which of several drafters that cost time serves each request in a step.

They mostly propose the same tokens, so a second one adds little, and a cheap one that goes first hides how deep a
better one would get. So each is valued as if it were alone, on a chain.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from outrider.speculative.goodput.budget import StepBudget
from outrider.speculative.goodput.cost_model import CostModel, Floats

_MAX_DEPTH = 12


@dataclass(frozen=True, slots=True)
class _ExpectedGain:
    """What one drafter is expected to bring, at its best chain length, in tokens a step."""

    gains: Floats  # [candidates]: less the cost of the request's own batch tokens and prefill
    overhead: float  # of calling the drafter, however many requests it serves


def select_drafters(budget: StepBudget, competitors: Mapping[str, tuple[CostModel, Mapping[str, int]]]) -> list[str]:
    """Sets each candidate's `assigned_drafter`, and returns the order to ask the drafters in.

    `competitors` has each drafter's cost model, and how many tokens it must prefill for each request that it serves.
    """
    expected = {name: _estimate_gain(budget, name, *competitor) for name, competitor in competitors.items()}
    ranking = sorted(expected, key=lambda name: expected[name].overhead - expected[name].gains.sum())
    candidates, best = list(budget.candidates.values()), np.zeros(len(budget.candidates))
    winners = []
    for name in ranking:
        lead = expected[name].gains - best
        if lead.clip(0).sum() > expected[name].overhead:
            winners.append(name)
            best += lead.clip(0)
            for index in np.flatnonzero(lead > 0).tolist():
                candidates[index].assigned_drafter = name
    # The best winner goes last, so that it can stand in for one that gives nothing.
    return winners[::-1] + [name for name in ranking if name not in winners]


def _estimate_gain(budget: StepBudget, drafter: str, cost: CostModel, uncomputed: Mapping[str, int]) -> _ExpectedGain:
    acceptance_rates, prefill = np.zeros((2, len(budget.candidates), 1))  # each [candidates, 1]
    node_cost = budget.node_cost(len(budget.candidates))
    for index, (request_id, candidate) in enumerate(budget.candidates.items()):
        if request_id in uncomputed:
            acceptance_rates[index] = candidate.acceptance[drafter].optimistic_acceptance(node_cost)
            prefill[index] = cost.prefill_seconds(uncomputed[request_id] - 1, candidate.context) / candidate.horizon
    pass_seconds = cost.predict_curve(1, len(uncomputed), budget.context)
    node_cost += budget.tokens_per_second * (pass_seconds[-1] - pass_seconds[0]) / len(uncomputed)
    depths = np.arange(1, 1 + (cost.parallel_levels or _MAX_DEPTH))
    accepted, num_passes = acceptance_rates**depths, np.ones_like(depths) if cost.parallel_levels else depths
    gains = (accepted - node_cost).clip(0).cumsum(1) - budget.tokens_per_second * prefill * (1 + accepted.cumsum(1))
    gains, overheads = gains.clip(0), budget.tokens_per_second * (cost.per_call + pass_seconds[0] * num_passes)
    depth = int((gains.sum(0) - overheads).argmax())
    return _ExpectedGain(gains[:, depth], float(overheads[depth]))
