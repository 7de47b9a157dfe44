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


def select_drafters(auction: StepBudget, entrants: Mapping[str, tuple[CostModel, Mapping[str, int]]]) -> list[str]:
    """Sets each bid's favourite, and returns the order to ask in. An entrant has a backlog for each bid it serves."""
    promises = {name: _promise(auction, name, *entrant) for name, entrant in entrants.items()}
    ranking = sorted(promises, key=lambda name: promises[name].overhead - promises[name].gains.sum())
    bids, best = list(auction.bids.values()), np.zeros(len(auction.bids))
    winners = []
    for name in ranking:
        lead = promises[name].gains - best
        if lead.clip(0).sum() > promises[name].overhead:
            winners.append(name)
            best += lead.clip(0)
            for index in np.flatnonzero(lead > 0).tolist():
                bids[index].favourite = name
    # The best winner goes last, so that it can stand in for one that gives nothing.
    return winners[::-1] + [name for name in ranking if name not in winners]


def _promise(auction: StepBudget, drafter: str, cost: CostModel, backlogs: Mapping[str, int]) -> _Promise:
    hopes, catch_ups = np.zeros((2, len(auction.bids), 1))
    row_price = auction.row_price(len(auction.bids))
    for index, (request_id, bid) in enumerate(auction.bids.items()):
        if request_id in backlogs:
            hopes[index] = bid.acceptance[drafter].hope(row_price)
            catch_ups[index] = cost.catch_up(backlogs[request_id] - 1, bid.context) / bid.horizon
    pass_seconds = cost.by_rows(1, len(backlogs), auction.context)
    row_price += auction.tokens_per_second * (pass_seconds[-1] - pass_seconds[0]) / len(backlogs)
    depths = np.arange(1, 1 + (cost.parallel_levels or _MAX_DEPTH))
    accepted, num_passes = hopes**depths, np.ones_like(depths) if cost.parallel_levels else depths
    gains = (accepted - row_price).clip(0).cumsum(1) - auction.tokens_per_second * catch_ups * (1 + accepted.cumsum(1))
    gains, overheads = gains.clip(0), auction.tokens_per_second * (cost.per_call + pass_seconds[0] * num_passes)
    depth = int((gains.sum(0) - overheads).argmax())
    return _Promise(gains[:, depth], float(overheads[depth]))
