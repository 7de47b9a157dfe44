"""What a learning run finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from outrider_learning.speed_ratio import Ratio
from outrider_services.tools.bench.figures import Figures
from outrider_services.tools.bench.stream import Reply

CHAIN = 8  # draft tokens a step, while acceptance is measured


@dataclass(frozen=True)
class CurvePoint:
    """The measurement on one workload's held-out prompts, after `requests` training requests of all workloads."""

    workload: str
    requests: int
    draft_version: str
    agreement: float | None
    tokens_per_step: float
    same_text: int  # replies that are the same as before any learning
    prompts: int


@dataclass(frozen=True)
class WallClockTiming:
    workload: str
    with_lookup: bool
    base: Figures
    learned: Figures
    speed_up: Ratio | None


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
    stages: list[tuple[str, int]] = field(default_factory=list)  # each workload, and the requests sent by its end
    points: list[CurvePoint] = field(default_factory=list)
    jobs: list[dict[str, Any]] = field(default_factory=list)
    wall_clock: list[WallClockTiming] = field(default_factory=list)
    interference: Interference | None = None
    swap: SwapTiming | None = None


def top1_agreement(replies: Sequence[Reply]) -> float | None:
    """Returns the share of draft tokens that were the target's own next token, worked out from the steps' lengths.

    All but the last token of a step were hits, and the last was a miss unless the whole chain was accepted.
    A reply's first token is never drafted, and its last step may be cut short, so neither says anything about a miss.
    """
    hits = sum(length - 1 for reply in replies for _, length in reply.timeline)
    misses = sum(length <= CHAIN for reply in replies for _, length in reply.timeline[1:-1])
    return hits / (hits + misses) if hits + misses else None
