"""Predicts a step's draft tokens before they exist, from histograms of those of the latest steps."""

from collections.abc import Sequence

import numpy as np

from outrider.core.batch import Floats, Ints
from outrider.speculative.goodput.outcomes import StepNodes
from outrider.step.trees import FloatField

MAX_DEPTH = 32  # of an adaptive tree
_NUM_BINS = 24
CENTRES = ((np.arange(_NUM_BINS, 0, -1) - 0.5) / _NUM_BINS) ** 2  # of the bins of probabilities, highest first
_MEMORY = 24  # in trees
_LOOKUP_PRIOR = 2  # in trees: the first forecast is a model's, and looked-up trees are often far worse
_MAX_SHARE = 0.95  # of a level's probability that the next is assumed to keep
_INITIAL_FIRST, _INITIAL_OTHER = 0.7, 0.1  # the probabilities of a node's children, until some have been seen


def _find_bins(probabilities: Floats) -> Ints:
    bins: Ints = np.maximum(_NUM_BINS - 1 - (np.sqrt(probabilities) * _NUM_BINS).astype(np.int64), 0)
    return bins


class Forecast:
    def __init__(self, has_model: Sequence[bool]) -> None:
        """Takes a flag for each drafter."""
        self._memories = np.where(has_model, _MEMORY, _LOOKUP_PRIOR)
        # Each is [drafters, depths, bins]: the nodes in one tree, by path probability and by priority.
        self._histograms = np.zeros((2, len(has_model), MAX_DEPTH, _NUM_BINS))
        self.nodes, self.leaves = self._histograms
        depths = np.arange(MAX_DEPTH)
        self._histograms[..., depths, _find_bins(_INITIAL_FIRST ** (depths + 1.0))] += 1
        self._histograms[..., depths, _find_bins(_INITIAL_FIRST**depths * _INITIAL_OTHER)] += 1

    def observe(self, nodes: StepNodes, num_trees: Ints, max_depths: Ints) -> None:
        """Takes, by drafter, how many adaptive trees it drafted, and how deep it was allowed to go."""
        places = (nodes.drafters * MAX_DEPTH + np.minimum(nodes.depths, MAX_DEPTH) - 1) * _NUM_BINS
        weights = (np.arange(MAX_DEPTH) < max_depths[:, None]) / (num_trees + self._memories)[:, None]
        self._memories = np.minimum(self._memories + num_trees, _MEMORY)
        for histogram, field in zip(self._histograms, (FloatField.PATH_PROBABILITY, FloatField.PRIORITY), strict=True):
            values = nodes.floats[field]
            counts = np.bincount(places + _find_bins(values), (values > 0) & nodes.is_adaptive, histogram.size)
            histogram += (counts.reshape(histogram.shape) - num_trees[:, None, None] * histogram) * weights[:, :, None]
        for drafter in ((max_depths > 0) & (max_depths < MAX_DEPTH)).nonzero()[0].tolist():
            self._extrapolate(drafter, int(max_depths[drafter]))

    def _extrapolate(self, drafter: int, depth: int) -> None:
        """The levels that were not drafted are taken to thin out as the last one that was did."""
        above, last = (1.0, *(self.leaves[drafter, :depth] @ CENTRES).tolist())[-2:]
        shares = (min(last / above, _MAX_SHARE) if above else 0.0) ** np.arange(1.0, MAX_DEPTH - depth + 1)
        self._histograms[:, drafter, depth:] = self._histograms[:, drafter, depth - 1, None] * shares[:, None]


def expected_accepted(histogram: Floats, max_nodes: int) -> Floats:
    """Returns [max_nodes + 1]: how many tokens the likeliest so many nodes of a histogram are expected to bring."""
    counts, tokens = np.zeros((2, _NUM_BINS + 1))
    counts[1:], tokens[1:] = histogram.cumsum(), (histogram * CENTRES).cumsum()
    return np.interp(np.arange(max_nodes + 1), counts, tokens)
