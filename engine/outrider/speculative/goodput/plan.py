"""What the controller tells a drafter that runs a model, before it starts. A draft replica is sent the same numbers."""

from dataclasses import dataclass
from math import ceil

from outrider.core.batch import Floats, Ints
from outrider.step.trees import Prices, Quota


@dataclass(frozen=True, slots=True)
class DraftPlan:
    probabilities: Floats  # [jobs, bins]: of a draft token, by its confidence
    means: Floats  # [jobs]: the chance that a first choice is right
    level_sizes: tuple[int, ...]  # for each forward pass after the first, the most nodes of all adaptive trees
    min_path_probability: float  # below which a node has no chance of being verified
    # A back end that pads its passes pays for the level sizes in any case. Any other is given generous ones, and stops
    # where nodes cost more than they gain. Both of these are in tokens.
    pass_prices: Floats | None = None  # of a draft pass, by its number of nodes
    node_prices: Floats | None = None  # of the target's verifying its first node, its second, and so on

    def part(self, jobs: Ints) -> "DraftPlan":
        """Returns the plan for some of the jobs, in this order."""
        sizes = self.level_sizes
        if len(jobs) < len(self.means) and self.pass_prices is None:
            sizes = tuple(ceil(size * len(jobs) / len(self.means)) for size in sizes)
        prices = self.pass_prices, self.node_prices
        return DraftPlan(self.probabilities[jobs], self.means[jobs], sizes, self.min_path_probability, *prices)

    def quota(self, level: int, num_fixed: int) -> Quota:
        count = self.level_sizes[level] if level < len(self.level_sizes) else 0
        if self.pass_prices is None or not count:
            return Quota(num_fixed, count)
        prices = self.pass_prices[num_fixed:] - self.pass_prices[num_fixed]
        return Quota(num_fixed, min(count, len(prices) - 1), Prices(prices, self.node_prices, self.means))
