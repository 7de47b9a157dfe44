"""How much of a long context a draft model sees. It treats that window as a whole text, starting at position 0."""

from outrider.core.batch import BatchShape
from outrider.speculative.goodput.cost_model import CostModel

_MIN_WINDOW = 2048
_PREFILL_BUDGET = 1024  # in the draft's own decode passes: a longer prefill would seldom pay for itself


def limit_window(cost: CostModel, max_positions: int) -> int:
    """Returns the longest context that is worth the draft's prefill, and sets it as `cost.window`."""
    window, budget = _MIN_WINDOW, _PREFILL_BUDGET * cost.predict(BatchShape(1, 0, 0))
    while window < max_positions and cost.prefill_seconds(2 * window, 2 * window) <= budget:
        window *= 2
    cost.window = window = min(window, max_positions)
    return window


def window_start(num_tokens: int, window: int) -> int:
    """Returns the window's first position. It moves by half a window, since each move prefills the other half again."""
    stride = max(1, window // 2)
    return max(0, -((window - num_tokens) // stride)) * stride
