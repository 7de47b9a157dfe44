"""A drafter's handle on a step's budget. It can be pickled, so a remote draft grows its trees as a local one does."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from outrider.speculative.goodput.budget import ExpectedPass, StepBudget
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
        self, trees: Mapping[str, TokenTree], leaves: Mapping[str, Iterable[int]], num_other_tokens: int
    ) -> Mapping[str, list[int]]:
        """Implements ExpansionPolicy: returns the leaves that the budget finds worth another draft pass."""
        started = self._clock()
        self.budget.merge(self._drafter, trees)
        chosen = self.budget.choose_leaves(self._drafter, self._cost, leaves, num_other_tokens) if self._cost else {}
        self.seconds += self._clock() - started
        return chosen

    def expected_pass(self, trees: Mapping[str, TokenTree]) -> ExpectedPass:
        """Returns the target's next forward pass, assuming that these are the step's last draft tokens."""
        self.budget.merge(self._drafter, trees)
        return self.budget.expected_pass()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clock": time.perf_counter}
