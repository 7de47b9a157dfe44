"""One step's token budget: the draft tokens (nodes) of all requests compete for the target's forward pass.

A node adds its path probability to the tokens that the step is expected to emit, and one batch token to the forward
pass. Time is priced in tokens, at the goodput of the latest steps. Whatever brings more tokens than it costs is done.

For example, two requests decode at 280 tokens a second, and each node adds 1 ms to their forward pass, which makes its
price 0.28. Request A has a chain with path probabilities 0.9, 0.7 and 0.4, and request B one with 0.5 and 0.1. So four
nodes are verified: three of A's and one of B's. Draft passes are decided at the same rate.

All of this is settled before the draft tokens exist. A GPU is told how many nodes each pass takes, from a forecast of
their probabilities, and ranks them itself. A CPU, whose passes need no fixed size, is told the prices.
"""

import math
from dataclasses import dataclass

import numpy as np

from outrider.core.batch import BatchShape, Floats, Ints
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.forecast import CENTRES, MAX_DEPTH, expected_accepted
from outrider.step.trees import Prices, Quota, expected_surplus

_MAX_WIDTH = 5
_MIN_PATH_PROBABILITY = 0.01
_MAX_LEVEL_NODES = 16  # for each tree, where prices decide
_SPARE_SHARE = 0.02  # of the forward pass's time, which spare batch tokens may add
_COST_SPAN = 8  # the cost of a node is averaged over this many further batch tokens
_HOST_BOUND_SHARE = 0.1  # of a pass's time: a device that idles so long would gain nothing from a shorter pass


@dataclass(frozen=True, slots=True)
class Baseline:
    """The step as it would be without the nodes of adaptive requests."""

    whole: BatchShape
    # Without the prefills: speculation cannot shorten them, and their low goodput would make time look cheap.
    decoding: BatchShape
    tokens: float  # that it is expected to emit
    context: float  # the mean length of an adaptive request


@dataclass(frozen=True, slots=True)
class Recent:
    """What the latest steps were like."""

    speed_up: float  # their goodput, over that of their baselines
    num_nodes: int  # that they would verify at this load
    host_seconds: float  # that the device waits for the host in a step


@dataclass(frozen=True, slots=True)
class Levels:
    """The draft passes after the first."""

    sizes: tuple[int, ...]
    net_gain: float  # in tokens


class StepBudget:
    def __init__(self, baseline: Baseline, target: CostModel, max_nodes: int, recent: Recent) -> None:
        self.context = baseline.context
        self._baseline, self._target, self._max_nodes = baseline, target, max_nodes
        self._recent_nodes = min(recent.num_nodes, max_nodes)
        # The target's forward pass, by the number of nodes verified.
        self._seconds = target.predict_curve(baseline.whole.num_tokens, max_nodes + _COST_SPAN, self.context)
        self.plain_seconds = target.predict(baseline.decoding) + recent.host_seconds
        self.tokens_per_second = baseline.tokens / self.plain_seconds * recent.speed_up
        # In a mixture of experts the first nodes cost the most, and the later ones are cheap only after them.
        first_price = self.node_cost(0)
        self.node_price = max(first_price, self.node_cost(self._recent_nodes))
        # A node that is far below the cost of verifying it will not be chosen, so it need not be drafted.
        self.min_path_probability = max(_MIN_PATH_PROBABILITY, min(first_price, 1) * 0.6)
        # Each further sibling tends to be about a third as likely as the one before.
        self.shape = (min(_MAX_WIDTH, 1 + int(math.log(self.min_path_probability, 1 / 3))),) * MAX_DEPTH
        self._expected = np.zeros(len(CENTRES))  # the nodes that have been drafted so far, by path probability

    @property
    def pass_seconds(self) -> float:
        """The time that the target's forward pass is expected to take."""
        return float(self._seconds[self._recent_nodes]) + self._target.attention(self._baseline.whole)

    def node_cost(self, num_nodes: int) -> float:
        """Returns the cost of verifying one more node after `num_nodes`, in the tokens that its time could emit."""
        seconds = self._seconds[min(num_nodes, self._max_nodes) :]
        return self.tokens_per_second * float(seconds[_COST_SPAN] - seconds[0]) / _COST_SPAN

    def expect(self, histogram: Floats) -> None:
        """Notes the forecast of the nodes that a drafter has been asked for."""
        self._expected += histogram

    def choose_first_level(
        self, cost: CostModel, openness: Floats, means: Floats, own_seconds: Floats, num_fixed: int
    ) -> tuple[Ints, float]:
        """Returns which requests are worth a place in a drafter's first pass, and the pass's net gain.

        For each, it takes the chance that no child of its root is right yet, the chance that one of the drafter's is,
        and the seconds that it alone costs. `num_fixed` requests are in the pass already.
        """
        first = self._count_expected()
        seconds = self._seconds[first : first + len(means) + 1]
        node_costs = (seconds[1:] - seconds[:-1]) * self.tokens_per_second
        if len(node_costs) > 1 and node_costs[0] > node_costs[-1]:  # no request gets a cheap place without the others
            node_costs = np.maximum(node_costs, node_costs.cumsum() / np.arange(1, len(node_costs) + 1))
        own_costs = (own_seconds + min(self.context, cost.window) * cost.per_slot) * self.tokens_per_second
        order = np.argsort(own_costs - openness * means)[: len(node_costs)]
        gains = expected_surplus(openness[order], means[order], node_costs) - own_costs[order]
        pass_costs = cost.predict_curve(num_fixed, len(order), self.context) * self.tokens_per_second
        net = gains.cumsum() - (pass_costs[1:] - pass_costs[0])
        best = int(net.argmax())
        return order[: best + 1], float(net[best])

    def plan_levels(self, cost: CostModel, leaves: Floats, num_trees: int, mean: float, runner_up: float) -> Levels:
        """`leaves` is the forecast for one tree, as [depths, bins]. A pass takes those that pay for their place."""
        one, many = cost.predict_curve(num_trees, _COST_SPAN, self.context)[[0, -1]] * self.tokens_per_second
        leaf_cost = (many - one) / _COST_SPAN
        gains = expected_surplus(CENTRES, mean, self.node_price) + expected_surplus(CENTRES, runner_up, self.node_price)
        is_taken = (gains > leaf_cost) & (self.min_path_probability < CENTRES)
        counts = num_trees * (leaves[:-1] @ is_taken)
        slot_cost = min(self.context, cost.window) * cost.per_slot * self.tokens_per_second
        pass_costs = one + (counts - num_trees) * leaf_cost + np.minimum(counts, num_trees) * slot_cost
        nets = num_trees * (leaves[:-1] @ (gains * is_taken)) - (0 if cost.parallel_levels else pass_costs)
        totals = np.append(0, nets[: cost.parallel_levels - 1 if cost.parallel_levels else None].cumsum())
        counts = counts[: totals.argmax()]
        sizes = np.ceil(counts + 2 * np.sqrt(counts)).astype(np.int64)  # the counts vary from step to step
        return Levels(tuple(sizes.tolist()), float(totals.max()))

    def price_passes(self, cost: CostModel, num_trees: int, num_fixed: int) -> tuple[tuple[int, ...], Floats, Floats]:
        """Returns generous level sizes, and the two lists of prices of a DraftPlan."""
        size = min(num_trees * _MAX_LEVEL_NODES, self._max_nodes)
        seconds = cost.predict_curve(0, size + num_fixed, self.context)
        seconds += np.arange(len(seconds)) * (min(self.context, cost.window) * cost.per_slot)
        verifying = self._seconds[self._count_expected() :][: 2 * size + _COST_SPAN]
        prices = seconds * self.tokens_per_second, (verifying[1:] - verifying[:-1]) * self.tokens_per_second
        return (size,) * (MAX_DEPTH - 1), *prices

    def _count_expected(self) -> int:
        """Returns how many of the nodes that have been drafted so far are likely to be verified."""
        return min(int(self._expected @ (self.node_price < CENTRES)), self._max_nodes)

    def count_spare_tokens(self) -> int:
        """Returns how many tokens could be added to the forward pass at almost no cost."""
        seconds = self._seconds[self._recent_nodes :]
        return int(np.searchsorted(seconds, seconds[0] * (1 + _SPARE_SHARE))) - 1

    def quota(self, num_fixed: int, num_spare: int, num_drafted: int, idle_seconds: float) -> Quota:
        """`num_drafted` bounds the adaptive nodes. For `idle_seconds` the device would only wait for the host."""
        count = min(num_drafted, self._max_nodes)
        if not self._target.padded_sizes:
            prices = (self._seconds[: count + 1] - self._seconds[0]) * self.tokens_per_second
            return Quota(num_fixed + num_spare, count, Prices(prices))
        if not count:
            return Quota(num_fixed + num_spare, 0)
        first = self._baseline.whole.num_tokens + num_spare
        seconds = self._target.predict_curve(first, count, self.context, pads=True)
        if idle_seconds:
            recent = self._seconds[self._recent_nodes]
            savings = np.maximum(recent - seconds, 0) * max(0.0, 1 - idle_seconds / (_HOST_BOUND_SHARE * recent))
            seconds = np.maximum(seconds, recent + idle_seconds) - savings
        best = int((expected_accepted(self._expected, count) - seconds * self.tokens_per_second).argmax())
        return Quota(num_fixed + num_spare, min(count, self._target.pad(first + best) - first))
