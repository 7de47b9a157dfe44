"""The controller's decisions before drafting: the shape of each request's tree, and which drafters it is sent to."""

import math
from collections.abc import Collection, Mapping, Sequence

from outrider.core.request import Request
from outrider.core.scheduler import ScheduledRequest
from outrider.speculation_params import count_nodes
from outrider.speculative.goodput.controller import ORDINARY_UNCOMPUTED, Controller
from outrider.speculative.goodput.selection import select_drafters
from outrider.speculative.goodput.stats import Fallback

_MAX_STEP_NODES = 1024  # over all requests, so that no set of fixed trees can make one step huge
_MIN_ADAPTIVE_NODES = 256  # on top of them if need be, so that fixed trees cannot crowd out `auto`
# While a first token is pending, drafts may prefill for this share of the step. With none, steady arrivals starve them.
_PREFILL_SHARE = 0.02


class StepPolicy:
    """A request is adaptive if it leaves its tree to the controller (`auto`), and fixed if it states a shape."""

    def __init__(
        self, controller: Controller, scheduled: Sequence[ScheduledRequest], decoding: Sequence[Request]
    ) -> None:
        """`decoding` are the scheduled requests that may speculate."""
        self._controller = controller
        self._is_first_token_pending = not all(item.request.usage.completion_tokens for item in scheduled)
        self._competitors: list[str] = []
        # A forward pass emits one token beyond the draft tokens that it accepts.
        decoding = [request for request in decoding if request.num_tokens_left > 1]
        adaptive = [request for request in decoding if request.speculation.shape is None]
        fixed = self._admit_fixed(decoding)
        fixed_nodes = {request.id: count_nodes(shape) for request, shape in fixed}
        max_nodes = max(_MIN_ADAPTIVE_NODES, _MAX_STEP_NODES - sum(fixed_nodes.values()))
        self.budget = controller.open_budget(scheduled, adaptive, fixed_nodes, max_nodes)
        # Each request to draft for, with the most children that a node may have at each depth.
        self.shapes = fixed + [(request, self.budget.shape[: request.num_tokens_left - 1]) for request in adaptive]
        self._context_lengths = {request.id: len(request.tokens) for request, _ in self.shapes}

    def order_drafters(self, uncomputed: Mapping[str, Mapping[str, int]]) -> list[str]:
        """Returns the order to ask the drafters in. Where several cost time, each request is assigned to one of them.

        `uncomputed` has, by drafter and then request, how many tokens the drafter would first have to prefill.
        """
        costs = {name: cost for name in uncomputed if (cost := self._controller.drafters[name])}
        competitors = {}
        for name, cost in costs.items() if len(costs) > 1 else ():
            if adaptive := {key: count for key, count in uncomputed[name].items() if key in self.budget.candidates}:
                competitors[name] = cost, adaptive
        self._competitors = select_drafters(self.budget, competitors) if len(competitors) > 1 else []
        return [name for name in uncomputed if name not in self._competitors] + self._competitors

    def choose_requests(self, drafter: str, uncomputed: Mapping[str, int]) -> list[str]:
        """Returns the ids of the requests that are worth this drafter's time."""
        fixed, adaptive = [], {}
        cost = self._controller.drafters[drafter]
        allowance = self.budget.plain_seconds * _PREFILL_SHARE if self._is_first_token_pending else math.inf
        for request_id, count in uncomputed.items():
            if cost and count > ORDINARY_UNCOMPUTED:
                if (seconds := cost.prefill_seconds(count, self._context_lengths[request_id])) > allowance:
                    self._controller.stats.fallbacks[drafter][Fallback.FIRST_TOKEN_PENDING] += 1
                    continue
                allowance -= seconds
            if request_id in self.budget.candidates:
                adaptive[request_id] = count
            else:
                fixed.append(request_id)
        return fixed + self._controller.choose_requests(self.budget, drafter, adaptive, len(fixed))

    def record_answers(self, drafter: str, answered: Collection[str]) -> None:
        """A request that its drafter gave no tree is open to the next drafter."""
        for request_id, candidates in self.budget.candidates.items() if drafter in self._competitors else ():
            if candidates.is_open_to(drafter):
                candidates.assigned_drafter = drafter if request_id in answered else None

    def _admit_fixed(self, decoding: Sequence[Request]) -> list[tuple[Request, tuple[int, ...]]]:
        admitted, room = [], _MAX_STEP_NODES
        for request in decoding:
            if request.speculation.shape:
                shape = request.speculation.shape[: request.num_tokens_left - 1]
                if count_nodes(shape) <= room:
                    admitted.append((request, shape))
                    room -= count_nodes(shape)
                else:
                    self._controller.stats.fallbacks[str(request.speculation.drafter)][Fallback.BATCH_FULL] += 1
        return admitted
