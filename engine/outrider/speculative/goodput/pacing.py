"""A drafter's handle on a step's auction. It can be pickled, so a remote draft is paced just as a local one is."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from outrider.speculative.goodput.budget import Forecast, StepBudget
from outrider.speculative.goodput.cost_model import CostModel
from outrider.tree import TokenTree


class Pacing:
    def __init__(self, budget: StepBudget, drafter: str, cost: CostModel | None, clock: Callable[[], float]) -> None:
        self.budget = budget
        self.seconds = 0.0  # that the decisions took
        self._drafter = drafter
        self._cost = cost
        self._clock = clock

    def __call__(
        self, trees: Mapping[str, TokenTree], leaves: Mapping[str, Iterable[int]], other_rows: int
    ) -> Mapping[str, list[int]]:
        """Of the paced trees' leaves, those worth expanding in a pass that already has `other_rows`."""
        started = self._clock()
        self.budget.merge(self._drafter, trees)
        chosen = self.budget.expand(self._drafter, self._cost, leaves, other_rows) if self._cost else {}
        self.seconds += self._clock() - started
        return chosen

    def forecast(self, trees: Mapping[str, TokenTree]) -> Forecast:
        """The target's pass, if these are the step's last guesses."""
        self.budget.merge(self._drafter, trees)
        return self.budget.forecast()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clock": time.perf_counter}
