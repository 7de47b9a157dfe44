"""Predicts every chain length and load from one run with a long chain, and the controller's cost curves."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

LONGEST_CHAIN = 8
MAX_CLIENTS = 256
_MAX_PREFILL_TOKENS = 1024  # a longer prompt takes several forward passes


@dataclass(frozen=True)
class Chain:
    """What a step with a chain of this length gives. Times are in units of a plain decoding step."""

    length: int
    tokens: float
    verifying: float
    drafting: float

    @property
    def speed_up(self) -> float:
        return self.tokens / (self.verifying + self.drafting)


@dataclass(frozen=True)
class SpeedUpForecast:
    length: int  # the best chain for one client; 0 if none pays
    tokens_per_step: float
    speed_up: float
    break_even_clients: int | None  # the fewest at which no chain pays; None if one does at MAX_CLIENTS
    cost_ratio: float  # of a draft's forward pass to the target's, at one token
    best_chain: Chain  # for one client, even if it does not pay


class Forecaster:
    def __init__(self, stats: Mapping[str, Any], drafter: str, num_requests: int, context: float) -> None:
        """`stats` are the engine's. Only `num_requests` of its requests drafted, one at a time."""
        controller = stats["controller"]
        self._target, self._draft = controller["costs"]["target"], controller["costs"].get(drafter)
        self._context = context
        self._num_steps = max(1, stats["steps"] - num_requests)  # a reply's first token is not drafted
        reaching = [self._num_steps, *stats["accepted_by_position"][:LONGEST_CHAIN], 0]
        self._runs = [more - fewer for more, fewer in pairwise(reaching)]  # steps, by draft tokens accepted
        self._levels = np.cumsum([0, *stats["drafted_by_position"][:LONGEST_CHAIN]]) / self._num_steps
        self._extra_tokens = stats["drafted"] / self._num_steps - self._levels[-1]
        self._draft_seconds = controller["seconds"].get(f"draft_{drafter}", 0.0) / self._num_steps
        if self._draft:
            # A total of seconds holds every stall of a busy machine, which the cost curves leave out. Set against
            # the target's curve, the stalls of the whole long chain would be charged to even the shortest.
            reply_tokens = sum(count * (run + 1) for run, count in enumerate(self._runs))
            prompt = max(1.0, context - reply_tokens / num_requests / 2)
            chunk = min(prompt, _MAX_PREFILL_TOKENS)
            prefill = self._pass_seconds(self._draft, 1, chunk) * prompt / chunk * num_requests / self._num_steps
            passes = self._draft["per_call"] + self._levels[-1] * self._pass_seconds(self._draft, 1, 1)
            self._draft_seconds = min(self._draft_seconds, passes + prefill)

    def forecast(self) -> SpeedUpForecast:
        lengths = range(LONGEST_CHAIN + 1)
        best = max(lengths, key=lambda length: self.speed_up(length, 1))
        loads = range(1, MAX_CLIENTS + 1)
        losing = (clients for clients in loads if max(self.speed_up(length, clients) for length in lengths) <= 1)
        cost_ratio = self._pass_seconds(self._draft, 1, 1) / self._pass_seconds(self._target, 1, 1)
        chain = max((self._chain(length, 1) for length in lengths[1:]), key=lambda chain: chain.speed_up)
        return SpeedUpForecast(
            best, self.tokens_per_step(best), self.speed_up(best, 1), next(losing, None), cost_ratio, chain
        )

    def tokens_per_step(self, length: int) -> float:
        """A shorter chain takes several steps for the same run. A run that filled the long chain had not ended."""
        *ended, unended = self._runs
        steps = sum(count * (run // (length + 1) + 1) for run, count in enumerate(ended))
        steps += unended * (LONGEST_CHAIN + 1) / (length + 1)
        return float(sum(count * (run + 1) for run, count in enumerate(self._runs)) / steps)

    def speed_up(self, length: int, clients: int) -> float:
        return self._chain(length, clients).speed_up if length else 1.0

    def _chain(self, length: int, clients: int) -> Chain:
        one_pass = self._pass_seconds(self._draft, 1, 1)
        # Each level less saves a pass, unless one pass gave them all. The rest, such as the prefill, stays.
        saved = (self._levels[-1] - self._levels[length]) * one_pass
        drafting = max(self._draft_seconds - saved, min(self._draft_seconds, one_pass))
        drafting *= self._pass_seconds(self._draft, clients, 1) / one_pass if one_pass else clients
        verifying = self._pass_seconds(self._target, clients, 1 + self._levels[length] + self._extra_tokens)
        plain = self._pass_seconds(self._target, clients, 1)
        return Chain(length, self.tokens_per_step(length), verifying / plain, float(drafting / plain))

    def _pass_seconds(self, cost: Mapping[str, Any] | None, clients: int, tokens_each: float) -> float:
        """Returns the predicted seconds of a forward pass. `cost` is what `CostModel.describe` gives."""
        if cost is None:
            return 0.0
        curve = cost["seconds_by_rows"]
        seconds = np.interp(clients * tokens_each, list(map(int, curve)), list(curve.values()))
        return float(seconds + clients * self._context * (cost["per_slot"] + tokens_each * cost["per_pair"]))
