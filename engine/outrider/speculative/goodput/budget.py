"""One step's decisions: the nodes of all requests compete for the target's time.

Time has a price in tokens, which is the goodput that the step would reach with the nodes in hand. A node is verified
if it is worth more than the time that its row adds, and a draft pass is run if its nodes are expected to be.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from outrider.core.batch import BatchShape
from outrider.speculative.goodput.candidates import CandidateTree
from outrider.speculative.goodput.cost_model import CostModel, Floats
from outrider.speculative.goodput.stats import Fallback
from outrider.tree import TokenTree

_MIN_WORTH = 0.01
_MAX_WIDTH, _MAX_DEPTH = 5, 32
_SPARE_SHARE = 0.02  # of the pass
_PRICED_ROWS = 8  # the going price of a row is the average over the next this many


@dataclass(frozen=True, slots=True)
class Baseline:
    """The step without the nodes that are up for auction."""

    whole: BatchShape
    decoding: BatchShape  # leaving out prompts, whose time no guess can save and which must not make time look cheap
    tokens: float


@dataclass(frozen=True, slots=True)
class NodeSelection:
    trees: dict[str, TokenTree]
    expected_accepted: float
    speed_up: float  # the goodput expected, over that of the baseline
    spare_rows: int = 0  # that could be added to the pass for next to nothing


@dataclass(frozen=True, slots=True)
class Forecast:
    """The target's coming pass."""

    trees: dict[str, TokenTree]
    seconds: float
    min_worth: float  # below which a node has no chance of being verified


class StepBudget:
    def __init__(
        self,
        candidates: dict[str, CandidateTree],
        baseline: Baseline,
        target: CostModel,
        max_nodes: int,
        recent_speed_up: float,
    ) -> None:
        self.candidates = candidates
        self._baseline = baseline
        self._max_nodes = min(max_nodes, len(candidates) * _MAX_WIDTH * _MAX_DEPTH)
        self.context = sum([candidate.context for candidate in candidates.values()]) / max(1, len(candidates))
        # Both are indexed by the number of nodes verified.
        count = self._max_nodes + _PRICED_ROWS
        self._decoding_seconds = self._whole_seconds = target.by_rows(baseline.decoding.rows, count, self.context)
        if baseline.whole.rows != baseline.decoding.rows:
            self._whole_seconds = target.by_rows(baseline.whole.rows, count, self.context)
        self._attention_seconds = target.attention(baseline.whole)
        self.committed_seconds = target.attention(baseline.decoding)  # and drafting, as it is decided
        self._plain_goodput = baseline.tokens / (float(self._decoding_seconds[0]) + self.committed_seconds)

        self.tokens_per_second = self._plain_goodput * recent_speed_up  # in tokens
        # A node far below the going price cannot win, so it need not be drafted or tracked.
        self._min_worth = max(_MIN_WORTH, min(self.row_price(0), 1) * 0.6)
        # Each further sibling tends to be about a third as likely as the one before.
        self.shape = (min(_MAX_WIDTH, 1 + int(math.log(self._min_worth, 1 / 3))),) * _MAX_DEPTH

    @property
    def plain_seconds(self) -> float:
        """The step's time without the nodes up for auction, or attention."""
        return float(self._whole_seconds[0])

    def row_price(self, num_nodes: int) -> float:
        """The going price in tokens, once so many nodes are verified."""
        seconds = self._whole_seconds[min(num_nodes, self._max_nodes) :]
        return self.tokens_per_second * float(seconds[_PRICED_ROWS] - seconds[0]) / _PRICED_ROWS

    def merge(self, drafter: str, trees: Mapping[str, TokenTree], *, is_modelled: bool = True) -> None:
        for request_id, tree in trees.items():
            if candidate := self.candidates.get(request_id):
                candidate.merge(drafter, tree, self._min_worth, is_modelled=is_modelled)

    def engage(self, drafter: str, cost: CostModel, uncomputed: Mapping[str, int], other_rows: int) -> list[str]:
        """The requests worth calling a drafter for, given how many tokens it must first read for each."""
        candidates = []
        for request_id, num_uncomputed in uncomputed.items():
            candidate = self.candidates[request_id]
            mean = candidate.acceptance[drafter].mean
            # Catching up is paid once, and serves every step that the request has left.
            catch_up = cost.catch_up(num_uncomputed - 1, candidate.context) * (1 + mean) / candidate.horizon
            candidates.append((candidate.open_worth, mean, catch_up))
        # The call, perhaps over a network, is paid once for all levels; the first brings this share of the gain.
        first_share = min(1.0, 1 - max([mean for _, mean, _ in candidates]) + self._min_worth)
        chosen = self._choose_rows(cost, candidates, other_rows, 0 if other_rows else cost.per_call * first_share)
        if chosen:
            self.committed_seconds += cost.per_call
        request_ids = list(uncomputed)
        return [request_ids[index] for index in chosen]

    def expand(
        self, drafter: str, cost: CostModel, leaves: Mapping[str, Iterable[int]], other_rows: int
    ) -> dict[str, list[int]]:
        """The leaves worth one more draft pass. None are once the next level does not pay."""
        places, candidates = [], []
        for request_id, nodes in leaves.items():
            candidate = self.candidates[request_id]
            mean = candidate.acceptance[drafter].mean
            for node, worth in candidate.open_worths(drafter, nodes):
                if worth > self._min_worth:
                    places.append((request_id, node))
                    candidates.append((worth, mean, 0.0))
        chosen: dict[str, list[int]] = {}
        for index in self._choose_rows(cost, candidates, other_rows, 0) if candidates else ():
            request_id, node = places[index]
            chosen.setdefault(request_id, []).append(node)
        return chosen

    def explain(self, drafter: str, cost: CostModel, request_id: str, num_uncomputed: int) -> Fallback:
        """What weighed most against a request that `engage` left out."""
        candidate = self.candidates[request_id]
        if not candidate.is_open_to(drafter):
            return Fallback.OUTBID
        if candidate.open_worth < 0.5:
            return Fallback.ALREADY_GUESSED
        if candidate.acceptance[drafter].mean < 0.3:
            return Fallback.LOW_ACCEPTANCE
        if cost.per_call > self._decoding_seconds[0] / 2:
            return Fallback.SLOW_CALL
        return Fallback.CATCH_UP if num_uncomputed > candidate.horizon and self._min_worth < 0.2 else Fallback.LOAD

    def select_nodes(self) -> NodeSelection:
        worths = self._all_worths()
        ranked, count, goodput = self._best_choice(worths)
        owners = [
            (request_id, node)
            for request_id, candidate in self.candidates.items()
            for node in range(len(candidate.worths))
        ]
        chosen: dict[str, list[int]] = {}
        for index in np.argsort(-worths, kind="stable")[:count].tolist():
            request_id, node = owners[index]
            chosen.setdefault(request_id, []).append(node)
        trees = {request_id: self.candidates[request_id].subtree(nodes) for request_id, nodes in chosen.items()}
        seconds = self._whole_seconds[count:]
        spare_rows = int(np.searchsorted(seconds, seconds[0] * (1 + _SPARE_SHARE))) - 1
        return NodeSelection(trees, float(ranked[:count].sum()), goodput / self._plain_goodput, spare_rows)

    def forecast(self) -> Forecast:
        trees = self.select_nodes().trees
        seconds = float(self._whole_seconds[sum(map(len, trees.values()))]) + self._attention_seconds
        return Forecast(trees, seconds, self._min_worth)

    def _all_worths(self) -> Floats:
        return np.fromiter(
            chain.from_iterable([candidate.worths for candidate in self.candidates.values()]), np.float64
        )

    def _best_choice(self, worths: Floats) -> tuple[Floats, int, float]:
        """The worths from the highest down, how many of them to verify, and the goodput that this gives."""
        ranked = np.sort(worths)[::-1][: self._max_nodes]
        tokens = np.concatenate(([self._baseline.tokens], ranked)).cumsum()
        goodputs = tokens / (self._decoding_seconds[: len(tokens)] + self.committed_seconds)
        count = int(goodputs.argmax())
        goodput = float(goodputs[count])
        if self._whole_seconds is not self._decoding_seconds:  # rows cost what they add to the real pass
            count = int((tokens - goodput * self._whole_seconds[: len(tokens)]).argmax())
        return ranked, count, goodput

    def _choose_rows(
        self, cost: CostModel, candidates: list[tuple[float, float, float]], other_rows: int, call_seconds: float
    ) -> list[int]:
        """Which candidates to add to a draft pass that has `other_rows`. Each would gain one child.

        A candidate is its open worth, the chance that its child is right, and any seconds that it alone costs.
        """
        ranked, count, goodput = self._best_choice(self._all_worths())
        # A child takes a new row of the verify pass or the place of a chosen node, whichever is cheaper.
        seconds = self._whole_seconds[count : count + len(candidates) + 1]
        prices = np.sort(np.concatenate(((seconds[1:] - seconds[:-1]) * goodput, ranked[:count])))[: len(candidates)]

        table = np.fromiter(chain.from_iterable(candidates), np.float64).reshape(-1, 3).T
        order = np.argsort(table[2] * goodput - table[0] * table[1])[: len(prices)]
        worth, mean, own_seconds = table[:, order]
        draft_seconds = cost.by_rows(other_rows, len(order), self.context)
        own_seconds += min(self.context, cost.window) * cost.per_slot
        net = (_expected_surplus(worth, mean, prices) - own_seconds * goodput).cumsum() - draft_seconds[1:] * goodput
        best = int(net.argmax())
        if net[best] <= (call_seconds - draft_seconds[0]) * goodput:
            return []
        self.committed_seconds += float(draft_seconds[best + 1] - draft_seconds[0])
        chosen: list[int] = order[: best + 1].tolist()
        return chosen


def _expected_surplus(worth: Floats, mean: Floats, price: Floats) -> Floats:
    """E[max(worth * p - price, 0)]: a child is verified only if its probability p turns out high enough.

    A draft is mostly either sure or lost, so p is taken to follow the Beta(a, 1) law that has this mean.
    """
    threshold = np.minimum(price / np.maximum(worth, 1e-9), 1)
    miss = 1 - mean
    surplus: Floats = worth * (mean - threshold + miss * threshold ** (1 / miss))
    return surplus
