"""The promotion gate. It compares two drafts on the same requests, so a change in traffic cannot pass for a gain."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outrider_learning.registry.drafts import Comparison

MIN_PROMPTS = 4
_MIN_GAIN = 0.001
_CLEAR_LOSS, _CLEAR_ERRORS = 0.03, 3


def compare(scores: NDArray[np.float64], parent_scores: NDArray[np.float64], lengths: Sequence[int]) -> Comparison:
    """The scores are [requests]: accepted tokens, of the `lengths` that each reply has."""
    tokens, count = sum(lengths), len(lengths)
    differences = scores - parent_scores
    # A request's tokens rise and fall together, so the request is the unit of the error.
    residuals = differences - differences.sum() / tokens * np.array(lengths)
    return Comparison(
        acceptance=scores.sum() / tokens,
        parent_acceptance=parent_scores.sum() / tokens,
        standard_error=np.sqrt((residuals**2).sum() * count / max(1, count - 1)) / tokens,
        prompts=count,
        tokens=tokens,
    )


def wins(comparison: Comparison) -> bool:
    return comparison.prompts >= MIN_PROMPTS and comparison.gain > max(_MIN_GAIN, comparison.standard_error)


def clearly_loses(comparison: Comparison) -> bool:
    return comparison.prompts >= MIN_PROMPTS and -comparison.gain > max(
        _CLEAR_LOSS, _CLEAR_ERRORS * comparison.standard_error
    )
