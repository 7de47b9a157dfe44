"""Which of several drafters that cost time should serve each request in a step.

They mostly guess the same tokens, so a second one adds little, and a cheap one that goes first hides how deep a better
one would get. So each is valued as if it were alone, on a chain.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from outrider.speculative.goodput.budget import StepBudget
from outrider.speculative.goodput.cost_model import CostModel, Floats

_MAX_DEPTH = 12


@dataclass(frozen=True, slots=True)
class _Promise:
    """In tokens a step."""

    gains: Floats  # for each bid, less the cost of its own rows
    overhead: float  # of calling the drafter, for however many


def select_drafters(budget: StepBudget, entrants: Mapping[str, tuple[CostModel, Mapping[str, int]]]) -> list[str]:
    """Sets each bid's favourite, and returns the order to ask in. An entrant has a backlog for each bid it serves."""
    promises = {name: _promise(budget, name, *entrant) for name, entrant in entrants.items()}
    ranking = sorted(promises, key=lambda name: promises[name].overhead - promises[name].gains.sum())
    candidates, best = list(budget.candidates.values()), np.zeros(len(budget.candidates))
    winners = []
    for name in ranking:
        lead = promises[name].gains - best
        if lead.clip(0).sum() > promises[name].overhead:
            winners.append(name)
            best += lead.clip(0)
            for index in np.flatnonzero(lead > 0).tolist():
                candidates[index].assigned_drafter = name
    # The best winner goes last, so that it can stand in for one that gives nothing.
    return winners[::-1] + [name for name in ranking if name not in winners]


def _promise(budget: StepBudget, drafter: str, cost: CostModel, uncomputed: Mapping[str, int]) -> _Promise:
    hopes, catch_ups = np.zeros((2, len(budget.candidates), 1))
    row_price = budget.row_price(len(budget.candidates))
    for index, (request_id, candidate) in enumerate(budget.candidates.items()):
        if request_id in uncomputed:
            hopes[index] = candidate.acceptance[drafter].optimistic_acceptance(row_price)
            catch_ups[index] = cost.catch_up(uncomputed[request_id] - 1, candidate.context) / candidate.horizon
    pass_seconds = cost.by_rows(1, len(uncomputed), budget.context)
    row_price += budget.tokens_per_second * (pass_seconds[-1] - pass_seconds[0]) / len(uncomputed)
    depths = np.arange(1, 1 + (cost.parallel_levels or _MAX_DEPTH))
    accepted, num_passes = hopes**depths, np.ones_like(depths) if cost.parallel_levels else depths
    gains = (accepted - row_price).clip(0).cumsum(1) - budget.tokens_per_second * catch_ups * (1 + accepted.cumsum(1))
    gains, overheads = gains.clip(0), budget.tokens_per_second * (cost.per_call + pass_seconds[0] * num_passes)
    depth = int((gains.sum(0) - overheads).argmax())
    return _Promise(gains[:, depth], float(overheads[depth]))
