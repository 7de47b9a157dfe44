"""Gives the main reason why requests went a step without a drafter that has a cost model."""

import numpy as np

from outrider.core.batch import Floats
from outrider.speculative.goodput.budget import StepBudget
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.stats import Fallback


def count_fallbacks(
    budget: StepBudget, cost: CostModel, is_open: np.ndarray, openness: Floats, means: Floats, is_behind: np.ndarray
) -> dict[Fallback, int]:
    """A request `is_behind` if the drafter would have to prefill more tokens than it is expected to have left."""
    conditions = {  # the first that holds counts
        Fallback.OUTBID: ~is_open,
        Fallback.ALREADY_GUESSED: openness < 0.5,
        Fallback.LOW_ACCEPTANCE: means < 0.3,
        Fallback.SLOW_CALL: np.full(len(means), cost.per_call > budget.plain_seconds / 2),
        Fallback.CATCH_UP: is_behind & (budget.min_path_probability < 0.2),
        Fallback.LOAD: np.ones(len(means), bool),
    }
    counts = np.bincount(np.argmax(list(conditions.values()), 0), minlength=len(conditions)).tolist()
    return {reason: count for reason, count in zip(conditions, counts, strict=True) if count}
