"""How long a target's steps take, as its controller has measured them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from outrider.speculative.goodput.cost_model import CostModel

TARGET = "target"


@dataclass(frozen=True)
class Costs:
    curves: Mapping[str, Mapping[str, Any]]  # of the target, and of each drafter that runs a model
    host_seconds: float = 0.0  # of a step, outside its passes
    padded_sizes: tuple[int, ...] = ()

    @classmethod
    def read(cls, controller: Mapping[str, Any]) -> Self:
        """Takes the `controller` of a target's status."""
        return cls(controller["costs"], controller["host_seconds"], tuple(controller["padded_sizes"]))

    def model(self, name: str) -> CostModel:
        """Returns a new one each time, since a controller changes those that it is given."""
        cost = CostModel.restore(self.curves[name])
        cost.padded_sizes = self.padded_sizes
        return cost
