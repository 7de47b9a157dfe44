"""The controller's state between steps: the cost models, the acceptance estimates, and the time saved up for probes."""

import random
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from outrider.core.batch import BatchShape
from outrider.core.request import Request
from outrider.core.scheduler import ScheduledRequest
from outrider.speculative.goodput.acceptance import Acceptance, Calibration
from outrider.speculative.goodput.budget import Baseline, NodeSelection, StepBudget
from outrider.speculative.goodput.candidates import CandidateTree
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.stats import ControllerStats
from outrider.tree import TokenTree

ORDINARY_UNCOMPUTED = 8  # tokens that a draft may lag by after a normal step; more than this counts as a prefill
_PROBE_STEPS = 4
_PROBE_SHARE, _ALL_PROBES_SHARE = 0.005, 0.01  # of the time of steps without a drafter: to probe it, and all of them
_INITIAL_REPLY_LENGTH, _REPLY_MEMORY = 128, 32
_TYPICAL_ACCEPTANCE = 0.7  # only to estimate what the requests with a fixed shape emit
_MAX_SPEED_UP = 2.5  # so that one lucky step cannot make every node of the next look too costly
_MAX_OBSERVED_REQUESTS = 8  # for each drafter in a step; sampling a larger batch bounds the time of learning


class Controller:
    def __init__(self, target: CostModel, drafters: dict[str, CostModel | None]) -> None:
        """A drafter without a cost is free, and is always asked."""
        self.target = target
        self.drafters = drafters
        self.stats = ControllerStats()
        # Confidences mean something else when sampling, so greedy requests are calibrated apart.
        self._calibrations = {is_greedy: {name: Calibration() for name in drafters} for is_greedy in (False, True)}
        self._acceptance: dict[str, dict[str, Acceptance]] = {}  # by request id, then drafter
        self._probe_seconds = dict.fromkeys(drafters, 0.0)  # by drafter: saved up for its next probe
        self._passed_over: set[str] = set()  # the drafters that got no request in this step
        self._probes: dict[str, tuple[str, int]] = {}  # by drafter: the request, and the steps that it has left
        self._reply_length = float(_INITIAL_REPLY_LENGTH)
        self._speed_up = 1.0
        self._random = random.Random(0)

    def add(self, request: Request) -> None:
        calibrations = self._calibrations[request.params.is_greedy]
        self._acceptance[request.id] = {name: Acceptance(shared) for name, shared in calibrations.items()}

    def remove(self, request: Request) -> None:
        del self._acceptance[request.id]
        if request.usage.completion_tokens:
            self._reply_length += (request.usage.completion_tokens - self._reply_length) / _REPLY_MEMORY

    def reconsider(self, drafter: str) -> None:
        """Called after a swap, so that the acceptance rate of the old weights does not keep better ones idle."""
        for calibrations in self._calibrations.values():
            calibrations[drafter].loosen()

    def open_budget(
        self,
        scheduled: Sequence[ScheduledRequest],
        adaptive: Sequence[Request],
        fixed_nodes: Mapping[str, int],
        max_nodes: int,
    ) -> StepBudget:
        """`fixed_nodes` has the size of the tree of each request with a fixed shape, by request id."""
        sequences = [
            (item.num_tokens + fixed_nodes.get(item.request.id, 0), item.request.table.num_computed)
            for item in scheduled
        ]
        whole = decoding = BatchShape.of(sequences)
        if adaptive and any(item.num_tokens > 1 for item in scheduled):
            decoding = BatchShape.of(
                (1 + fixed_nodes.get(item.request.id, 0), len(item.request.tokens)) for item in scheduled if item.emits
            )
        odds = _TYPICAL_ACCEPTANCE / (1 - _TYPICAL_ACCEPTANCE)
        tokens = sum([item.emits for item in scheduled]) + sum(
            odds * (1 - _TYPICAL_ACCEPTANCE**nodes) for nodes in fixed_nodes.values()
        )
        candidates = {}
        for request in adaptive:
            horizon = min(request.num_tokens_left, max(self._reply_length, request.usage.completion_tokens))
            candidates[request.id] = CandidateTree(len(request.tokens), horizon, self._acceptance[request.id])
        return StepBudget(candidates, Baseline(whole, decoding, tokens), self.target, max_nodes, self._speed_up)

    def choose_requests(
        self, budget: StepBudget, drafter: str, uncomputed: Mapping[str, int], num_other_tokens: int
    ) -> list[str]:
        """Returns the ids of the adaptive requests that a drafter should serve in this step."""
        cost = self.drafters[drafter]
        if cost is None or not uncomputed:
            return list(uncomputed)
        offered = {
            key: num_uncomputed
            for key, num_uncomputed in uncomputed.items()
            if budget.candidates[key].is_open_to(drafter)
        }
        chosen = budget.choose_requests(drafter, cost, offered, num_other_tokens) if offered else []
        if chosen or num_other_tokens:
            self._probe_seconds[drafter] = 0.0
        else:
            self._passed_over.add(drafter)
            for calibrations in self._calibrations.values():
                calibrations[drafter].age()
            chosen = self._probe(budget, drafter, cost, uncomputed)
        for request_id in uncomputed.keys() - chosen:
            budget.candidates[request_id].acceptance[drafter].fade()
            self.stats.fallbacks[drafter][
                budget.explain_fallback(drafter, cost, request_id, uncomputed[request_id])
            ] += 1
        return chosen

    def select_nodes(self, budget: StepBudget) -> NodeSelection:
        if not budget.candidates:
            return NodeSelection({}, 0.0, 1.0)
        result = budget.select_nodes()
        self._speed_up = min(max(1.0, result.speed_up), _MAX_SPEED_UP)
        return result

    def learn_acceptance(
        self, budget: StepBudget, drafted: Mapping[str, Mapping[str, TokenTree]], emitted: Mapping[str, list[int]]
    ) -> None:
        """`drafted` has the whole trees, before any pruning, by drafter and then request id."""
        for drafter, trees in drafted.items():
            for request_id in self._sample_requests(trees, emitted):
                self._acceptance[request_id][drafter].observe(trees[request_id], emitted[request_id])
        for request_id in self._sample_requests(budget.candidates, emitted):
            budget.candidates[request_id].settle_disputes(emitted[request_id])

    def learn_target_time(self, shape: BatchShape, seconds: float) -> None:
        self.target.observe([shape], seconds)
        # Only these steps earn probes, or the few requests that can be probed would pay a share of everyone's time.
        for drafter in self._passed_over:
            self._probe_seconds[drafter] += seconds * min(_PROBE_SHARE, _ALL_PROBES_SHARE / len(self._passed_over))
        self._passed_over.clear()

    def describe(self) -> dict[str, Any]:
        costs = {"target": self.target} | {name: cost for name, cost in self.drafters.items() if cost}
        return self.stats.describe() | {
            "acceptance": {
                name: {"greedy": self._calibrations[True][name].mean, "sampled": self._calibrations[False][name].mean}
                for name in self.drafters
            },
            "costs": {name: cost.describe() for name, cost in costs.items()},
        }

    def _sample_requests(self, request_ids: Iterable[str], emitted: Container[str]) -> list[str]:
        tested = [request_id for request_id in request_ids if request_id in emitted]
        return self._random.sample(tested, _MAX_OBSERVED_REQUESTS) if len(tested) > _MAX_OBSERVED_REQUESTS else tested

    def _probe(self, budget: StepBudget, drafter: str, cost: CostModel, uncomputed: Mapping[str, int]) -> list[str]:
        """Now and then returns one request for an idle drafter, whose estimates could otherwise never improve."""
        request_id, steps_left = self._probes.pop(drafter, ("", 0))
        if not steps_left or request_id not in uncomputed:
            request_id, steps_left = min(uncomputed, key=uncomputed.__getitem__), _PROBE_STEPS
            context = int(min(budget.candidates[request_id].context, cost.window))
            seconds = _PROBE_STEPS * (cost.per_call + cost.predict(BatchShape(1, context, context)))
            if seconds + cost.prefill_seconds(uncomputed[request_id] - 1, context) > self._probe_seconds[drafter]:
                return []
            self._probe_seconds[drafter] = 0.0
            self.stats.num_probes += 1
        # The steps of a long prefill test no draft token, so they do not count towards the probe.
        self._probes[drafter] = (request_id, steps_left - (uncomputed[request_id] <= ORDINARY_UNCOMPUTED))
        if not budget.candidates[request_id].is_open_to(drafter):
            budget.candidates[request_id].probed_drafters.add(drafter)
        return [request_id]
