"""The controller's state between steps: the cost models, the acceptance estimates, and the latest steps' figures."""

import random
from collections.abc import Mapping
from typing import Any

from outrider.core.request import Request
from outrider.speculative.goodput.acceptance import Acceptance
from outrider.speculative.goodput.budget import Levels, Recent
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.forecast import Forecast
from outrider.speculative.goodput.host_drafters import HostDrafterRecord
from outrider.speculative.goodput.probes import Probes
from outrider.speculative.goodput.stats import ControllerStats

_INITIAL_REPLY_LENGTH, _REPLY_MEMORY = 128, 32
_STEP_MEMORY = 8
# Costs and forecasts change slowly, so where steps are short, only some are learned from. This is in seconds.
_REFIT_PERIOD = 0.04
_EAGER_STEPS = 32  # after the start, all of which are


class Controller:
    def __init__(self, target: CostModel, drafters: dict[str, CostModel | None], num_rows: int) -> None:
        """A drafter without a cost model runs on the host, and takes little time."""
        self.target = target
        self.drafters = drafters
        self.numbers = {name: number for number, name in enumerate(drafters)}
        self.stats = ControllerStats()
        self.acceptance = Acceptance(len(drafters), num_rows)
        self.forecast = Forecast([cost is not None for cost in drafters.values()])
        self.records = {name: HostDrafterRecord() for name in drafters}
        self.probes = Probes()
        self.reply_length = float(_INITIAL_REPLY_LENGTH)
        self.host_seconds = 0.0  # that the device waits for the host between two steps
        self.idle_seconds = 0.0  # the part of that in which the host was working ahead, and could not keep up
        self.levels: dict[str, tuple[int, Levels]] = {}  # by drafter: planned since the last refit, for so many trees
        self._random = random.Random(0)
        self._tokens = self._seconds = 1.0  # of a step, over those of its baseline
        self._num_nodes, self._num_adaptive = 0.0, 1.0

    def start(self, request: Request) -> None:
        self.acceptance.start(request.row, request.params.is_greedy)

    def remove(self, request: Request) -> None:
        if request.usage.completion_tokens:
            self.reply_length += (request.usage.completion_tokens - self.reply_length) / _REPLY_MEMORY

    def reconsider(self, drafter: str) -> None:
        """Called after a swap, so that the acceptance rate of the old weights does not keep better ones idle."""
        self.acceptance.loosen(self.numbers[drafter])

    def recent(self, num_adaptive: int) -> Recent:
        # The number of nodes that is best hardly grows with the load, since the other batch tokens take their room.
        num_nodes = self._num_nodes * min(1.0, num_adaptive / self._num_adaptive)
        return Recent(max(1.0, self._tokens / self._seconds), round(num_nodes), self.host_seconds)

    def learn_step(self, tokens: float, seconds: float, num_nodes: int, num_adaptive: int) -> None:
        """Takes a step's expected tokens and its time, each over its baseline's, and its verified adaptive nodes."""
        self._tokens += (tokens - self._tokens) / _STEP_MEMORY
        self._seconds += (seconds - self._seconds) / _STEP_MEMORY
        self._num_nodes += (num_nodes - self._num_nodes) / _STEP_MEMORY
        self._num_adaptive += (num_adaptive - self._num_adaptive) / _STEP_MEMORY

    def is_due_to_refit(self, step_seconds: float) -> bool:
        """Steps are drawn at random, or a pattern in the load could hide some kind of step for ever."""
        if self.stats.num_steps > _EAGER_STEPS and self._random.random() * _REFIT_PERIOD > step_seconds:
            return False
        self.levels.clear()
        return True

    def learn_host_time(self, seconds: float, is_ahead: bool) -> None:
        self.host_seconds += (seconds - self.host_seconds) / _STEP_MEMORY
        self.idle_seconds = self.host_seconds if is_ahead else 0.0

    def describe(self) -> dict[str, Any]:
        costs: Mapping[str, CostModel | None] = {"target": self.target} | self.drafters
        return self.stats.describe() | {
            "probes": self.probes.num_begun,
            "acceptance": {name: self.acceptance.describe(number) for name, number in self.numbers.items()},
            "costs": {name: cost.describe() for name, cost in costs.items() if cost},
            "host_seconds": self.host_seconds,
            "padded_sizes": list(self.target.padded_sizes),
        }
