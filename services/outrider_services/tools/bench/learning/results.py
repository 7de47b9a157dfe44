"""What a learning run finds."""

from dataclasses import dataclass, field
from typing import Any

from outrider_learning.speed_ratio import Ratio
from outrider_services.tools.bench.figures import Figures


@dataclass(frozen=True)
class Interference:
    rate: float
    rounds: int
    paused: Figures
    training: Figures
    decode_ratio: Ratio | None  # over the requests that the old draft served to their end


@dataclass(frozen=True)
class SwapTiming:
    """Times between the steps of one stream."""

    median_step_s: float
    longest_step_s: float
    longest_step_without_swap_s: float


@dataclass
class LearningResults:
    stages: dict[str, int] = field(default_factory=dict)  # each workload, and the requests sent by its end
    gains: list[dict[str, Any]] = field(default_factory=list)  # as in /admin/gain, after each job
    jobs: list[dict[str, Any]] = field(default_factory=list)
    training: dict[str, Any] | None = None  # the cost of all jobs
    interference: Interference | None = None
    swap: SwapTiming | None = None
