"""The controller's decisions in one step: the shape of each request's tree, and which drafters draft how much of it.

A request is adaptive if it leaves its tree to the controller (`auto`), and fixed if it states a shape. Requests go by
their index in the step.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from outrider.core.batch import BatchShape, Floats, Ints
from outrider.core.scheduler import ScheduledRequest
from outrider.speculation_params import MAX_TREE_NODES, count_nodes
from outrider.speculative.goodput.budget import Baseline, Levels, StepBudget
from outrider.speculative.goodput.controller import Controller
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.fallbacks import count_fallbacks
from outrider.speculative.goodput.forecast import MAX_DEPTH
from outrider.speculative.goodput.plan import DraftPlan
from outrider.speculative.goodput.probes import ORDINARY_UNCOMPUTED
from outrider.speculative.goodput.selection import Competitor, select_drafters
from outrider.speculative.goodput.stats import Fallback
from outrider.step.trees import CLOSING_POWER

_MAX_STEP_NODES = 1024  # over all requests, so that no set of fixed trees can make one step huge
_MIN_ADAPTIVE_NODES = 256  # on top of them if need be, so that fixed trees cannot crowd out `auto`
# While a first token is pending, drafts may prefill for this share of the step. With none, steady arrivals starve them.
_PREFILL_SHARE = 0.02
_TYPICAL_ACCEPTANCE = 0.7  # only to estimate what the requests with a fixed shape emit
_LOAD_CHANGE = 0.1
_ANY = -1  # as the drafter that a request is assigned to

# For a drafter: the requests that it can serve, and how many tokens it would first have to prefill for each.
Offer = tuple[Ints, Ints]


class StepPolicy:
    def __init__(self, controller: Controller, scheduled: Sequence[ScheduledRequest], is_on: bool) -> None:
        self._controller, self._scheduled = controller, scheduled
        table = np.array(
            [
                (each.row, each.min_length, each.num_prompt_tokens, each.max_length, item.num_tokens, item.emits)
                for item in scheduled
                for each in [item.request]
            ],
            np.int64,
        )
        self.rows, self.lengths, prompt_lengths, max_lengths, self.num_tokens, self.emits = table.T.copy()
        self.first_slots = np.array([item.request.table.num_computed for item in scheduled], np.int64)
        self.tokens_left, num_generated = max_lengths - self.lengths, self.lengths - prompt_lengths
        self._horizons = np.minimum(self.tokens_left, np.maximum(controller.reply_length, num_generated))
        self._is_first_token_pending = np.count_nonzero(num_generated) < len(scheduled)
        # A request's first token is never drafted, so that it does not wait for a draft's prefill.
        self.is_decoding = (self.emits > 0) & (num_generated > 0)
        # A forward pass emits one token beyond the draft tokens that it accepts.
        may_draft = self.is_decoding & (self.tokens_left > 1) & is_on
        self.is_adaptive = may_draft & np.array([item.request.speculation.shape is None for item in scheduled])
        self.num_adaptive = int(np.count_nonzero(self.is_adaptive))
        self.fixed_shapes = self._admit_fixed((may_draft & ~self.is_adaptive).nonzero()[0].tolist())
        self.fixed_nodes = np.zeros(len(scheduled), np.int64)
        for index, shape in self.fixed_shapes.items():
            self.fixed_nodes[index] = count_nodes(shape)
        self._num_fixed_nodes = sum(self.fixed_nodes.tolist())
        self.plain_shape = BatchShape.of_arrays(self.num_tokens, self.first_slots)  # of the pass without any nodes
        self.baseline = self._find_baseline()
        max_nodes = max(_MIN_ADAPTIVE_NODES, _MAX_STEP_NODES - self._num_fixed_nodes)
        max_nodes = min(max_nodes, self.num_adaptive * MAX_TREE_NODES)
        self.budget = StepBudget(self.baseline, controller.target, max_nodes, controller.recent(self.num_adaptive))

        self.has_probe = False
        self.passed_over: list[str] = []  # the drafters with a cost model that got no request
        # By drafter: how many adaptive trees it drafted, and how deep they could get.
        self.num_trees, self.max_depths = np.zeros((2, len(controller.drafters)), np.int64)
        self._competitors: list[str] = []
        self._assigned = np.full(len(scheduled), _ANY)  # of the drafters that cost time, the only one to be asked
        self._covered = np.zeros(len(scheduled))  # the chance that a child of the root is right
        self._levels: dict[str, Levels] = {}

    def order_drafters(self, offers: Mapping[str, Offer]) -> list[str]:
        """Returns the order to ask the drafters in. Where several cost time, each request is assigned to one."""
        controller, competitors = self._controller, {}
        costs = {name: cost for name in offers if (cost := controller.drafters[name])}
        if len(costs) > 1 and self.num_adaptive:
            node_cost = self.budget.node_cost(self.num_adaptive)
            for name, cost in costs.items():
                indices, uncomputed = (each[self.is_adaptive[offers[name][0]]] for each in offers[name])
                if len(indices):
                    rates = controller.acceptance.optimistic(controller.numbers[name], self.rows[indices], node_cost)
                    competitors[name] = Competitor(
                        cost, indices, rates, self._spread_prefill(cost, indices, uncomputed)
                    )
        if len(competitors) > 1:
            self._competitors, won = select_drafters(self.budget, competitors, len(self.rows), node_cost)
            for name, indices in won.items():
                self._assigned[indices] = controller.numbers[name]
        return [name for name in offers if name not in self._competitors] + self._competitors

    def choose_requests(self, drafter: str, indices: Ints, uncomputed: Ints) -> Ints:
        """Returns the requests that are worth this drafter's time."""
        if (cost := self._controller.drafters[drafter]) is None:
            return self._choose_on_host(drafter, indices)
        if self._is_first_token_pending:
            indices, uncomputed = self._limit_prefill(drafter, cost, indices, uncomputed)
        is_adaptive = self.is_adaptive[indices]
        fixed: Ints = indices[~is_adaptive]
        if len(fixed) == len(indices):
            return fixed
        chosen = self._choose_adaptive(drafter, cost, indices[is_adaptive], uncomputed[is_adaptive], len(fixed))
        return np.concatenate([fixed, chosen])

    def plan(self, drafter: str, indices: Ints) -> DraftPlan:
        """For a drafter with a cost model, and the requests that `choose_requests` gave it."""
        controller, budget = self._controller, self.budget
        number, cost, rows = controller.numbers[drafter], controller.drafters[drafter], self.rows[indices]
        assert cost is not None
        probabilities = controller.acceptance.calibration(number, rows)
        if self._competitors:  # a probe beside the assigned drafter is scored, but not verified
            probabilities *= self._is_open_to(number, indices)[:, None]
        num_trees, pass_prices, node_prices = int(np.count_nonzero(self.is_adaptive[indices])), None, None
        sizes = self._levels[drafter].sizes if drafter in self._levels else ()
        if num_trees and not cost.padded_sizes:
            sizes, pass_prices, node_prices = budget.price_passes(cost, num_trees, self._num_fixed_nodes)
        self.max_depths[number] = 1 + len(sizes)
        means = controller.acceptance.means(number, rows)
        return DraftPlan(probabilities, means, sizes, budget.min_path_probability, pass_prices, node_prices)

    def record_trees(self, drafter: str, indices: Ints) -> None:
        """Takes the requests that a drafter gave a tree. Any other of its own is open to the next drafter."""
        controller, number = self._controller, self._controller.numbers[drafter]
        indices = indices[self.is_adaptive[indices]]
        if self._competitors and controller.drafters[drafter]:
            indices = indices[self._is_open_to(number, indices)]
        if drafter in self._competitors:
            self._assigned[self._assigned == number] = _ANY
            self._assigned[indices] = number
        if not controller.drafters[drafter]:
            self.max_depths[number] = MAX_DEPTH
        self.num_trees[number] = len(indices)
        if len(indices):
            self.budget.expect(controller.forecast.nodes[number, : self.max_depths[number]].sum(0) * len(indices))
        else:
            self.max_depths[number] = 0

    def record_coverage(self, indices: Ints, covered: Floats, *, is_modelled: bool) -> None:
        """Takes the chance that one of the root's children in each of a drafter's trees is right."""
        if is_modelled:  # asked again, the draft model would mostly repeat what it has drafted ahead
            self._covered[indices] = 1
        else:
            self._covered[indices] += covered

    def _choose_on_host(self, drafter: str, indices: Ints) -> Ints:
        is_adaptive, budget = self.is_adaptive[indices], self.budget
        count, record = int(np.count_nonzero(is_adaptive)), self._controller.records[drafter]
        if not count or record.is_worth_asking(count, budget.plain_seconds, budget.tokens_per_second):
            return indices
        self._controller.stats.fallbacks[drafter][Fallback.LOAD] += count
        return indices.compress(~is_adaptive)

    def _choose_adaptive(self, drafter: str, cost: CostModel, indices: Ints, uncomputed: Ints, num_fixed: int) -> Ints:
        controller, budget, number = self._controller, self.budget, self._controller.numbers[drafter]
        rows, is_open = self.rows[indices], self._is_open_to(number, indices)
        means = controller.acceptance.means(number, rows)
        openness = 1 - np.minimum(self._covered[indices], 1) ** CLOSING_POWER
        is_chosen, offered = np.zeros(len(indices), bool), is_open.nonzero()[0]
        if len(offered):
            # The prefill is paid once, so its time is spread over the steps that the request has left. The cheaper
            # nodes are, the more of it is repaid by deeper levels.
            prefill = self._spread_prefill(cost, indices, uncomputed) * (1 + means * min(budget.node_price, 1))
            chances = controller.acceptance.add_runners_up(number, rows, means, budget.node_price)
            best, gain = budget.choose_first_level(
                cost, openness[offered], chances[offered], prefill[offered], num_fixed
            )
            best, call_cost = offered[best], 0 if num_fixed else cost.per_call * budget.tokens_per_second
            if gain > 0:
                levels = self._plan_levels(drafter, cost, rows[best], means[best])
                if gain + levels.net_gain * sum(openness[best].tolist()) / len(best) > call_cost:
                    is_chosen[best], self._levels[drafter] = True, levels
        if num_fixed or np.count_nonzero(is_chosen):
            controller.probes.reset(drafter)
        else:
            self.passed_over.append(drafter)
            controller.acceptance.age(number)
            ids = [self._scheduled[index].request.id for index in indices.tolist()]
            requests = dict(
                zip(ids, zip(uncomputed.tolist(), self.lengths[indices].tolist(), strict=True), strict=True)
            )
            if (probed := controller.probes.choose(drafter, cost, requests)) is not None:
                is_chosen[ids.index(probed)] = self.has_probe = True
        if np.count_nonzero(is_chosen) < len(indices):
            left = ~is_chosen
            controller.acceptance.fade(number, rows[left])
            is_behind = uncomputed[left] > self._horizons[indices[left]]
            reasons = count_fallbacks(budget, cost, is_open[left], openness[left], means[left], is_behind)
            controller.stats.fallbacks[drafter].update(reasons)
        return indices[is_chosen]

    def _plan_levels(self, drafter: str, cost: CostModel, rows: Ints, means: Floats) -> Levels:
        """The plan of the step before stands, unless the forecast or the number of trees has changed much since."""
        controller, number = self._controller, self._controller.numbers[drafter]
        num_trees, levels = controller.levels.get(drafter, (0, None))
        if levels is None or abs(len(rows) - num_trees) > _LOAD_CHANGE * num_trees:
            runner_up, leaves = controller.acceptance.runner_up(number, rows), controller.forecast.leaves[number]
            levels = self.budget.plan_levels(cost, leaves, len(rows), float(means.mean()), runner_up)
            controller.levels[drafter] = len(rows), levels
        return levels

    def _limit_prefill(self, drafter: str, cost: CostModel, indices: Ints, uncomputed: Ints) -> Offer:
        allowance, is_kept = self.budget.pass_seconds * _PREFILL_SHARE, np.ones(len(indices), bool)
        for place in np.flatnonzero(uncomputed > ORDINARY_UNCOMPUTED).tolist():
            if (seconds := cost.prefill_seconds(uncomputed[place], self.lengths[indices[place]])) > allowance:
                self._controller.stats.fallbacks[drafter][Fallback.FIRST_TOKEN_PENDING] += 1
                is_kept[place] = False
            else:
                allowance -= seconds
        return indices[is_kept], uncomputed[is_kept]

    def _spread_prefill(self, cost: CostModel, indices: Ints, uncomputed: Ints) -> Floats:
        seconds: Floats = cost.prefill_seconds(uncomputed - 1, self.lengths[indices]) / self._horizons[indices]
        return seconds

    def _is_open_to(self, number: int, indices: Ints) -> np.ndarray:
        assigned = self._assigned[indices]
        is_open: np.ndarray = (assigned == _ANY) | (assigned == number)
        return is_open

    def _find_baseline(self) -> Baseline:
        whole = decoding = self.plain_shape
        if self.fixed_shapes:
            whole = decoding = BatchShape.of_arrays(self.num_tokens + self.fixed_nodes, self.first_slots)
        if self.num_adaptive and self.plain_shape.num_tokens > len(self.rows):
            decoding = BatchShape.of_arrays((1 + self.fixed_nodes) * self.emits, self.lengths)
        tokens = float(np.count_nonzero(self.emits))
        if self.fixed_shapes:
            tokens += (
                (1 - _TYPICAL_ACCEPTANCE**self.fixed_nodes).sum() * _TYPICAL_ACCEPTANCE / (1 - _TYPICAL_ACCEPTANCE)
            )
        return Baseline(whole, decoding, tokens, float(self.lengths @ self.is_adaptive) / max(1, self.num_adaptive))

    def _admit_fixed(self, indices: list[int]) -> dict[int, tuple[int, ...]]:
        admitted, room = {}, _MAX_STEP_NODES
        for index in indices:
            speculation = self._scheduled[index].request.speculation
            if speculation.shape:
                shape = speculation.shape[: self.tokens_left[index] - 1]
                if count_nodes(shape) <= room:
                    admitted[index] = shape
                    room -= count_nodes(shape)
                else:
                    self._controller.stats.fallbacks[str(speculation.drafter)][Fallback.BATCH_FULL] += 1
        return admitted
