"""How much of a long context a draft model reads. It takes those tokens for a whole text, starting at position 0."""

from outrider.core.batch import BatchShape
from outrider.speculative.goodput.cost_model import CostModel

_MIN_WINDOW = 2048
_READING_BUDGET = 1024  # in the draft's own passes: a window that takes longer to read would seldom pay for itself


def limit_window(cost: CostModel, max_positions: int) -> int:
    """Returns the longest context that is worth the draft's prefill, and tells the cost model."""
    window, budget = _MIN_WINDOW, _READING_BUDGET * cost.predict(BatchShape(1, 0, 0))
    while window < max_positions and cost.catch_up(2 * window, 2 * window) <= budget:
        window *= 2
    cost.window = window = min(window, max_positions)
    return window


def window_start(num_tokens: int, window: int) -> int:
    """It moves by half a window, because the draft must read the other half again each time."""
    stride = max(1, window // 2)
    return max(0, -((window - num_tokens) // stride)) * stride
