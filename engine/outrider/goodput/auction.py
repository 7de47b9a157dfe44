"""One step's decisions: the nodes of all requests compete for the target's time.

Time has a price in tokens, which is the goodput that the step would reach with the nodes in hand. A node is verified
if it is worth more than the time that its row adds, and a draft pass is run if its nodes are expected to be.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from outrider.batch import PassShape
from outrider.goodput.bid import Bid
from outrider.goodput.cost import Floats, PassCost
from outrider.goodput.ledger import Fallback
from outrider.tree import ROOT, TokenTree

_MIN_WORTH = 0.02
_MIN_WORTH_ROWS = 16


@dataclass(frozen=True, slots=True)
class Baseline:
    """The step without the nodes that are up for auction."""

    whole: PassShape
    decoding: PassShape  # leaving out prompts, whose time no guess can save and which must not make time look cheap
    tokens: float


@dataclass(frozen=True, slots=True)
class _Outcome:
    """The best choice among the nodes in hand."""

    ranked: Floats  # all worths, highest first
    count: int
    goodput: float


class Auction:
    def __init__(self, bids: dict[str, Bid], baseline: Baseline, target: PassCost, max_nodes: int) -> None:
        self.bids = bids
        self._baseline = baseline
        self._target = target
        self._max_nodes = max_nodes
        self._context = sum(bid.context for bid in bids.values()) / max(1, len(bids))
        self._other_seconds = target.attention(baseline.decoding) + target.per_call  # and drafting, as it is decided
        # No node under half of the going price can win, so those need not be tracked.
        seconds = target.by_rows(baseline.whole.rows, _MIN_WORTH_ROWS, self._context)
        plain_goodput = baseline.tokens / (target.predict(baseline.decoding) + target.per_call)
        going_price = plain_goodput * float(seconds[-1] - seconds[0]) / _MIN_WORTH_ROWS
        self._min_worth = max(_MIN_WORTH, going_price / 2)

    def absorb(self, drafter: str, trees: Mapping[str, TokenTree]) -> None:
        for request_id, tree in trees.items():
            if bid := self.bids.get(request_id):
                bid.absorb(drafter, tree, self._min_worth)

    def engage(self, drafter: str, cost: PassCost, backlogs: Mapping[str, int], other_rows: int) -> list[str]:
        """The requests worth calling a drafter for, given how many tokens it must first read for each."""
        bids = [self.bids[request_id] for request_id in backlogs]
        means = [bid.acceptance[drafter].mean for bid in bids]
        # Catching up is paid once, and serves every step that the request has left.
        seconds = [
            catch_up_seconds(cost, backlog - 1, bid.context) * (1 + mean) / bid.horizon
            for bid, mean, backlog in zip(bids, means, backlogs.values(), strict=True)
        ]
        worths = [bid.open_worth(drafter, ROOT) for bid in bids]
        # The call, perhaps over a network, is paid once for all levels; the first brings this share of the gain.
        call_seconds = 0.0 if other_rows else cost.per_call * min(1.0, 1 - max(means) + 2 * self._min_worth)
        chosen = self._choose_rows(cost, worths, means, seconds, other_rows, call_seconds)
        if chosen:
            self._other_seconds += cost.per_call
        return [bids[index].request_id for index in chosen]

    def expand(
        self, drafter: str, cost: PassCost, leaves: Mapping[str, Sequence[int]], other_rows: int
    ) -> dict[str, list[int]]:
        """The leaves worth one more draft pass. None are once the next level does not pay."""
        candidates, worths, means = [], [], []
        for request_id, nodes in leaves.items():
            bid = self.bids[request_id]
            mean = bid.acceptance[drafter].mean
            for node in nodes:
                if (worth := bid.open_worth(drafter, node)) > self._min_worth:
                    candidates.append((request_id, node))
                    worths.append(worth)
                    means.append(mean)
        chosen: dict[str, list[int]] = {}
        for index in self._choose_rows(cost, worths, means, [0.0] * len(worths), other_rows, 0.0):
            chosen.setdefault(candidates[index][0], []).append(candidates[index][1])
        return chosen

    def explain(self, drafter: str, request_id: str, backlog: int) -> Fallback:
        """What weighed most against a request that `engage` left out."""
        bid = self.bids[request_id]
        if bid.open_worth(drafter, ROOT) < 0.5:
            return Fallback.ALREADY_GUESSED
        if bid.acceptance[drafter].mean < 0.3:
            return Fallback.LOW_ACCEPTANCE
        return Fallback.CATCH_UP if backlog > bid.horizon and self._min_worth < 0.1 else Fallback.LOAD

    def settle(self) -> tuple[dict[str, TokenTree], float]:
        """Each request's tree to verify, and how many of all their nodes are expected to be accepted."""
        worths = self._all_worths()
        outcome = self._best_outcome(worths)
        owners = [(bid, node) for bid in self.bids.values() for node in range(len(bid.worths))]
        chosen: dict[Bid, list[int]] = {}
        for index in np.argsort(-worths, kind="stable")[: outcome.count].tolist():
            bid, node = owners[index]
            chosen.setdefault(bid, []).append(node)
        trees = {bid.request_id: bid.subtree(nodes) for bid, nodes in chosen.items()}
        return trees, float(outcome.ranked[: outcome.count].sum())

    def _all_worths(self) -> Floats:
        return np.fromiter(chain.from_iterable([bid.worths for bid in self.bids.values()]), np.float64)

    def _best_outcome(self, worths: Floats) -> _Outcome:
        baseline = self._baseline
        ranked = np.sort(worths)[::-1][: self._max_nodes]
        tokens = np.concatenate(([baseline.tokens], ranked)).cumsum()
        seconds = self._target.by_rows(baseline.decoding.rows, len(ranked), self._context)
        goodputs = tokens / (seconds + self._other_seconds)
        count = int(goodputs.argmax())
        goodput = float(goodputs[count])
        if baseline.whole.rows != baseline.decoding.rows:  # rows cost what they add to the real pass
            seconds = self._target.by_rows(baseline.whole.rows, len(ranked), self._context)
            count = int((tokens - goodput * seconds).argmax())
        return _Outcome(ranked, count, goodput)

    def _choose_rows(
        self,
        cost: PassCost,
        worths: list[float],
        means: list[float],
        own_seconds: list[float],
        other_rows: int,
        call_seconds: float,
    ) -> list[int]:
        """Which candidates to put in a draft pass that already has `other_rows`. Each would gain one child."""
        if not worths:
            return []
        count = len(worths)
        outcome = self._best_outcome(self._all_worths())
        # A child takes a new row of the verify pass or the place of a chosen node, whichever is cheaper.
        verify_seconds = self._target.by_rows(self._baseline.whole.rows + outcome.count, count, self._context)
        new_rows = (verify_seconds[1:] - verify_seconds[:-1]) * outcome.goodput
        prices = np.sort(np.concatenate((new_rows, outcome.ranked[: outcome.count])))[:count]

        table = np.array([worths, means, own_seconds])
        order = np.argsort(table[2] * outcome.goodput - table[0] * table[1])
        worth, mean, own = table[:, order]
        draft_seconds = cost.by_rows(other_rows, count, self._context)
        added_seconds = draft_seconds[1:] - draft_seconds[0] + self._context * cost.per_slot * _count_up(count)
        gains = (_expected_surplus(worth, mean, prices) - own * outcome.goodput).cumsum()
        net = gains - (added_seconds + call_seconds) * outcome.goodput
        best = int(net.argmax())
        if net[best] <= 0:
            return []
        self._other_seconds += float(added_seconds[best])
        chosen: list[int] = order[: best + 1].tolist()
        return chosen


def catch_up_seconds(cost: PassCost, num_tokens: int, context: int) -> float:
    return num_tokens * (cost.per_bulk_row + cost.per_pair * (context - num_tokens / 2))


def _count_up(count: int) -> Floats:
    return np.arange(1.0, count + 1)


def _expected_surplus(worth: Floats, mean: Floats, price: Floats) -> Floats:
    """E[max(worth * p - price, 0)]: a child is verified only if its probability p turns out high enough.

    A draft is mostly either sure or lost, so p is taken to follow the Beta(a, 1) law that has this mean.
    """
    threshold = np.minimum(price / np.maximum(worth, 1e-9), 1)
    miss = 1 - mean
    surplus: Floats = worth * (mean - threshold + miss * threshold ** (1 / miss))
    return surplus
