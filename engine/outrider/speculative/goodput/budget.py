"""One step's token budget: the draft tokens (nodes) of all requests compete for the target's forward pass.

A node adds its path probability to the tokens that the step is expected to emit, and one batch token to the forward
pass. Nodes are ranked by path probability, and the step verifies as many as give the highest goodput.

For example, two requests decode. Their forward pass takes 10 ms plus 1 ms for each node, and drafting took 2 ms.
Request A has a chain with path probabilities 0.9, 0.7 and 0.4, and request B one with 0.5 and 0.1:

    nodes verified    none   A 0.9   A 0.7   B 0.5   A 0.4   B 0.1
    expected tokens    2.0     2.9     3.6     4.1     4.5     4.6
    milliseconds        12      13      14      15      16      17
    tokens a second    167     223     257     273     281     271

So four nodes are verified: three of A's and one of B's. At 281 tokens a second, a millisecond costs 0.28 tokens, and
B's second node would bring only 0.1. Drafting is decided at the same rate: a draft pass runs only if its nodes are
expected to bring more tokens than its time costs.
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

_MIN_PATH_PROBABILITY = 0.01
_MAX_WIDTH, _MAX_DEPTH = 5, 32
_SPARE_SHARE = 0.02  # of the forward pass's time, which spare batch tokens may add
_COST_SPAN = 8  # the cost of a node is averaged over this many further batch tokens


@dataclass(frozen=True, slots=True)
class Baseline:
    """The step as it would be without the nodes of adaptive requests."""

    whole: BatchShape
    # Without the prefills: speculation cannot shorten them, and their low goodput would make time look cheap.
    decoding: BatchShape
    tokens: float  # that it is expected to emit


@dataclass(frozen=True, slots=True)
class NodeSelection:
    trees: dict[str, TokenTree]
    expected_accepted: float
    speed_up: float  # the goodput expected, over that of the baseline
    num_spare_tokens: int = 0  # that could be added to the forward pass at almost no cost


@dataclass(frozen=True, slots=True)
class ExpectedPass:
    """The target's next forward pass, as it would be with the nodes drafted so far."""

    trees: dict[str, TokenTree]
    seconds: float
    min_path_probability: float  # below which a node has no chance of being verified


class StepBudget:
    def __init__(
        self,
        candidates: dict[str, CandidateTree],
        baseline: Baseline,
        target: CostModel,
        max_nodes: int,
        recent_speed_up: float,
    ) -> None:
        self.candidates = candidates  # by request id, for the adaptive requests
        self._baseline = baseline
        self._max_nodes = min(max_nodes, len(candidates) * _MAX_WIDTH * _MAX_DEPTH)
        contexts = [candidate.context for candidate in candidates.values()]
        self.context = sum(contexts) / max(1, len(candidates))  # the mean length of a request
        # The target's forward pass without and with the prefills. Both are indexed by the number of nodes verified.
        count = self._max_nodes + _COST_SPAN
        self._decoding_seconds = target.predict_curve(baseline.decoding.num_tokens, count, self.context)
        self._whole_seconds = self._decoding_seconds
        if baseline.whole.num_tokens != baseline.decoding.num_tokens:
            self._whole_seconds = target.predict_curve(baseline.whole.num_tokens, count, self.context)
        self._attention_seconds = target.attention(baseline.whole)
        self.committed_seconds = target.attention(baseline.decoding)  # drafting is added as it is decided
        self._plain_goodput = baseline.tokens / (float(self._decoding_seconds[0]) + self.committed_seconds)

        self.tokens_per_second = self._plain_goodput * recent_speed_up  # converts a time into a cost in tokens
        # A node that is far below the cost of verifying it will not be chosen, so it need not be drafted or tracked.
        self._min_path_probability = max(_MIN_PATH_PROBABILITY, min(self.node_cost(0), 1) * 0.6)
        # Each further sibling tends to be about a third as likely as the one before.
        self.shape = (min(_MAX_WIDTH, 1 + int(math.log(self._min_path_probability, 1 / 3))),) * _MAX_DEPTH

    @property
    def plain_seconds(self) -> float:
        """The time of the baseline's forward pass, without its attention."""
        return float(self._whole_seconds[0])

    def node_cost(self, num_nodes: int) -> float:
        """Returns the cost of verifying one more node after `num_nodes`, in the tokens that its time could emit."""
        seconds = self._whole_seconds[min(num_nodes, self._max_nodes) :]
        return self.tokens_per_second * float(seconds[_COST_SPAN] - seconds[0]) / _COST_SPAN

    def merge(self, drafter: str, trees: Mapping[str, TokenTree], *, is_modelled: bool = True) -> None:
        for request_id, tree in trees.items():
            if candidate := self.candidates.get(request_id):
                candidate.merge(drafter, tree, self._min_path_probability, is_modelled=is_modelled)

    def choose_requests(
        self, drafter: str, cost: CostModel, uncomputed: Mapping[str, int], num_other_tokens: int
    ) -> list[str]:
        """Returns the requests that are worth calling a drafter for, given how many tokens it must prefill for each."""
        candidates = []
        for request_id, num_uncomputed in uncomputed.items():
            candidate = self.candidates[request_id]
            mean = candidate.acceptance[drafter].mean
            # The prefill is paid once, so its time is spread over the steps that the request has left.
            prefill = cost.prefill_seconds(num_uncomputed - 1, candidate.context) * (1 + mean) / candidate.horizon
            candidates.append((candidate.open_probability, mean, prefill))
        # The call, perhaps over a network, is paid once for all levels; the first brings this share of the gain.
        first_share = min(1.0, 1 - max([mean for _, mean, _ in candidates]) + self._min_path_probability)
        call_seconds = 0 if num_other_tokens else cost.per_call * first_share
        chosen = self._choose_draft_batch(cost, candidates, num_other_tokens, call_seconds)
        if chosen:
            self.committed_seconds += cost.per_call
        request_ids = list(uncomputed)
        return [request_ids[index] for index in chosen]

    def choose_leaves(
        self, drafter: str, cost: CostModel, leaves: Mapping[str, Iterable[int]], num_other_tokens: int
    ) -> dict[str, list[int]]:
        """Returns, by request id, the leaves that are worth one more draft pass. It is empty once no level pays."""
        places, candidates = [], []
        for request_id, nodes in leaves.items():
            candidate = self.candidates[request_id]
            mean = candidate.acceptance[drafter].mean
            for node, path_probability in candidate.open_probabilities(drafter, nodes):
                if path_probability > self._min_path_probability:
                    places.append((request_id, node))
                    candidates.append((path_probability, mean, 0.0))
        chosen: dict[str, list[int]] = {}
        for index in self._choose_draft_batch(cost, candidates, num_other_tokens, 0) if candidates else ():
            request_id, node = places[index]
            chosen.setdefault(request_id, []).append(node)
        return chosen

    def explain_fallback(self, drafter: str, cost: CostModel, request_id: str, num_uncomputed: int) -> Fallback:
        """Returns the main reason why `choose_requests` left a request out."""
        candidate = self.candidates[request_id]
        if not candidate.is_open_to(drafter):
            return Fallback.OUTBID
        if candidate.open_probability < 0.5:
            return Fallback.ALREADY_GUESSED
        if candidate.acceptance[drafter].mean < 0.3:
            return Fallback.LOW_ACCEPTANCE
        if cost.per_call > self._decoding_seconds[0] / 2:
            return Fallback.SLOW_CALL
        if num_uncomputed > candidate.horizon and self._min_path_probability < 0.2:
            return Fallback.CATCH_UP
        return Fallback.LOAD

    def select_nodes(self) -> NodeSelection:
        """Returns the trees to verify: the nodes of highest path probability, as many as maximise goodput."""
        path_probabilities = self._all_path_probabilities()
        ranked, count, goodput = self._best_choice(path_probabilities)
        owners = [
            (request_id, node)
            for request_id, candidate in self.candidates.items()
            for node in range(len(candidate.path_probabilities))
        ]
        chosen: dict[str, list[int]] = {}
        for index in np.argsort(-path_probabilities, kind="stable")[:count].tolist():
            request_id, node = owners[index]
            chosen.setdefault(request_id, []).append(node)
        trees = {request_id: self.candidates[request_id].subtree(nodes) for request_id, nodes in chosen.items()}
        seconds = self._whole_seconds[count:]
        num_spare_tokens = int(np.searchsorted(seconds, seconds[0] * (1 + _SPARE_SHARE))) - 1
        return NodeSelection(trees, float(ranked[:count].sum()), goodput / self._plain_goodput, num_spare_tokens)

    def expected_pass(self) -> ExpectedPass:
        trees = self.select_nodes().trees
        seconds = float(self._whole_seconds[sum(map(len, trees.values()))]) + self._attention_seconds
        return ExpectedPass(trees, seconds, self._min_path_probability)

    def _all_path_probabilities(self) -> Floats:
        return np.fromiter(
            chain.from_iterable([candidate.path_probabilities for candidate in self.candidates.values()]), np.float64
        )

    def _best_choice(self, path_probabilities: Floats) -> tuple[Floats, int, float]:
        """Returns the path probabilities in descending order, how many of them to verify, and the resulting goodput."""
        ranked = np.sort(path_probabilities)[::-1][: self._max_nodes]
        tokens = np.concatenate(([self._baseline.tokens], ranked)).cumsum()
        goodputs = tokens / (self._decoding_seconds[: len(tokens)] + self.committed_seconds)
        count = int(goodputs.argmax())
        goodput = float(goodputs[count])
        if self._whole_seconds is not self._decoding_seconds:  # with prefills, a node costs what it adds to the whole
            count = int((tokens - goodput * self._whole_seconds[: len(tokens)]).argmax())
        return ranked, count, goodput

    def _choose_draft_batch(
        self, cost: CostModel, candidates: list[tuple[float, float, float]], num_other_tokens: int, call_seconds: float
    ) -> list[int]:
        """Returns the indices of the candidates to add to a draft pass, in which each would gain one child.

        A candidate is (its open probability, the chance that its child is right, the seconds that it alone costs).
        """
        ranked, count, goodput = self._best_choice(self._all_path_probabilities())
        # A child takes a new token of the target's batch or displaces a chosen node, whichever costs less.
        seconds = self._whole_seconds[count : count + len(candidates) + 1]
        new_token_costs = (seconds[1:] - seconds[:-1]) * goodput
        node_costs = np.sort(np.concatenate((new_token_costs, ranked[:count])))[: len(candidates)]

        table = np.fromiter(chain.from_iterable(candidates), np.float64).reshape(-1, 3).T  # [3, candidates]
        order = np.argsort(table[2] * goodput - table[0] * table[1])[: len(node_costs)]
        path_probability, mean, own_seconds = table[:, order]
        draft_seconds = cost.predict_curve(num_other_tokens, len(order), self.context)
        own_seconds += min(self.context, cost.window) * cost.per_slot
        gains = _expected_surplus(path_probability, mean, node_costs) - own_seconds * goodput
        net = gains.cumsum() - draft_seconds[1:] * goodput
        best = int(net.argmax())
        if net[best] <= (call_seconds - draft_seconds[0]) * goodput:
            return []
        self.committed_seconds += float(draft_seconds[best + 1] - draft_seconds[0])
        chosen: list[int] = order[: best + 1].tolist()
        return chosen


def _expected_surplus(path_probability: Floats, mean: Floats, node_cost: Floats) -> Floats:
    """Returns E[max(path_probability * p - node_cost, 0)]: a child is verified only if its own p is high enough.

    A draft is mostly either sure or far off, so p is taken to follow the Beta(a, 1) distribution that has this mean.
    All arrays are [candidates].
    """
    threshold = np.minimum(node_cost / np.maximum(path_probability, 1e-9), 1)
    miss = 1 - mean
    surplus: Floats = path_probability * (mean - threshold + miss * threshold ** (1 / miss))
    return surplus
