"""Estimates how likely a draft token is to be accepted, from the draft tokens that were tested.

Each drafter's confidences are mapped to the acceptance rates that were measured for them, over all requests.
A request's own recent record then shifts that. Drafters go by their number, and requests by their row on the device.
"""

import numpy as np

from outrider.core.batch import Floats, Ints
from outrider.speculative.goodput.outcomes import Tests
from outrider.step.trees import CONFIDENCE_EDGES, LOG_ODDS_EDGES

_CENTRES = 1 / (1 + np.exp(0.25 - np.append(LOG_ODDS_EDGES, 5.0)))

_BIN_PRIOR, _BIN_MEMORY = 6.0, 400  # in tested tokens: the raw confidence's weight, and how far back a bin looks
_MEAN_PRIOR, _MEAN_MEMORY, _INITIAL_MEAN = 2.0, 800, 0.7
_INITIAL_RUNNER_UP, _RUNNER_UP_MAX_COST = 0.15, 0.4  # few runners-up are verified once a node costs that much
_MAX_RUNNER_UP = 0.5
_LOOSE_WEIGHT = 16  # in tested tokens: what an estimate's weight drops to when it may be out of date
_OPTIMISM, _LUCK = 0.4, 0.8  # one test's standard deviation is at most 0.5
_IDLE_FADE = 0.998  # for each step
_REQUEST_PRIOR, _ODDS_PRIOR = 8, 4
_REQUEST_FADE = 0.97  # for each step; a reply moves between easy and hard passages
_TRUST_EDGES = np.array(
    [0.6, 0.8, 0.95]
)  # of a draft token's own probability: a long match may know what no model does
_TRUST_PRIOR, _TRUST_MEMORY = 2.0, 40.0  # in probability that was at stake
_TRUST_SLACK = 0.5  # beyond 0 and 1, so that luck evens out but a long streak is soon unlearned
_CEILING = 0.999  # keeps a child's path probability below its parent's
UNCALIBRATED = _CEILING * _CENTRES  # [bins]: a confidence, taken at its word


class Acceptance:
    def __init__(self, num_drafters: int, num_rows: int) -> None:
        # Confidences mean something else when sampling, so each drafter has a group of estimates for sampled requests,
        # and then one for greedy requests.
        num_groups = 2 * num_drafters
        self._rates = np.tile(_CENTRES, (num_groups, 1))  # [groups, bins]
        self._rate_weights = np.full_like(self._rates, _BIN_PRIOR)  # how many tests each rate stands on
        self._means = np.full(num_groups, _INITIAL_MEAN)  # how often its first choice is right
        self._mean_weights = np.full(num_groups, _MEAN_PRIOR)
        self._runners_up = np.full(num_groups, _INITIAL_RUNNER_UP)  # how often another of its choices is
        self._trusts = np.ones((num_groups, len(_TRUST_EDGES) + 1))
        self._trust_weights = np.full_like(self._trusts, _TRUST_PRIOR)
        self._is_greedy = np.zeros(num_rows, np.int64)
        # Each request's record with each drafter: its tested tokens, their hits and expected hits, and its tested first
        # choices and their hits.
        self._records = np.zeros((5, num_drafters, num_rows))
        self._record_starts = np.arange(5)[:, None] * num_drafters * num_rows

    def start(self, row: int, is_greedy: bool) -> None:
        self._is_greedy[row], self._records[:, :, row] = is_greedy, 0

    def calibration(self, drafter: int, rows: Ints) -> Floats:
        """Returns [rows, bins]: by a draft token's confidence, the chance that it is accepted if its parent is."""
        tests, hits, expected = self._records[:3, drafter].take(rows, 1)
        hit_ratio = (hits + _ODDS_PRIOR) / (expected + _ODDS_PRIOR)
        miss_ratio = (tests - hits + _ODDS_PRIOR) / (tests - expected + _ODDS_PRIOR)
        rates = self._rates[self._group(drafter, rows)]
        shifted = rates * (hit_ratio / miss_ratio)[:, None]
        probabilities: Floats = _CEILING * shifted / (shifted + 1 - rates)
        return probabilities

    def probabilities(self, drafter: int, rows: Ints, confidences: Floats) -> Floats:
        """Looks up [rows, nodes] confidences."""
        bins = CONFIDENCE_EDGES.searchsorted(confidences, "right")
        probabilities: Floats = self.calibration(drafter, rows)[np.arange(len(rows))[:, None], bins]
        return probabilities

    def trusts(self, drafter: int, rows: Ints, probabilities: Floats) -> Floats:
        """Returns, for [rows, nodes] probabilities, the share of what they claim beyond a model's that comes true."""
        return np.maximum(np.minimum(self._trusts, 1), 0)[
            self._group(drafter, rows)[:, None], _TRUST_EDGES.searchsorted(probabilities)
        ]

    def means(self, drafter: int, rows: Ints) -> Floats:
        """Returns the chance that each request's next first choice is right, before its confidence is known."""
        tests, hits = self._records[3:, drafter].take(rows, 1)
        means: Floats = (hits + _REQUEST_PRIOR * self._means[self._group(drafter, rows)]) / (tests + _REQUEST_PRIOR)
        return _CEILING * means

    def runner_up(self, drafter: int, rows: Ints) -> float:
        return min(max(float(self._runners_up[self._group(drafter, rows)].mean()), 0.0), _MAX_RUNNER_UP)

    def add_runners_up(self, drafter: int, rows: Ints, means: Floats, node_cost: float) -> Floats:
        """From the chance that a first choice is right, returns the chance that any verified choice is."""
        share = max(0.0, 1 - node_cost / _RUNNER_UP_MAX_COST)
        chances: Floats = np.minimum(means + self._runners_up[self._group(drafter, rows)] * share, _CEILING)
        return chances

    def optimistic(self, drafter: int, rows: Ints, node_cost: float) -> Floats:
        """Returns the chance that a level of each request's tree has the right token, raised if tests are few.

        Drafters are compared by this, so a request's own record counts only beyond what luck explains.
        """
        groups, (tests, hits) = self._group(drafter, rows), self._records[3:, drafter, rows]
        surplus = hits - self._means[groups] * tests
        shift = np.sign(surplus) * (abs(surplus) - _LUCK * np.sqrt(tests)).clip(0) / (tests + _REQUEST_PRIOR)
        optimism = _OPTIMISM / np.sqrt(self._mean_weights[groups] + tests)
        return self.add_runners_up(drafter, rows, self._means[groups] + shift + optimism, node_cost)

    def describe(self, drafter: int) -> dict[str, float]:
        return {"greedy": float(self._means[2 * drafter + 1]), "sampled": float(self._means[2 * drafter])}

    def loosen(self, drafter: int) -> None:
        """Keeps the estimates but lowers their weights, so that a few tests can move them."""
        for weights in (self._rate_weights, self._mean_weights):
            weights[2 * drafter : 2 * drafter + 2].clip(max=_LOOSE_WEIGHT, out=weights[2 * drafter : 2 * drafter + 2])

    def age(self, drafter: int) -> None:
        """Lowers the means' weights after a step without this drafter, since the traffic may have changed."""
        for group in (2 * drafter, 2 * drafter + 1):
            if self._mean_weights[group] > _LOOSE_WEIGHT:
                self._mean_weights[group] *= _IDLE_FADE

    def fade(self, drafter: int, rows: Ints) -> None:
        """Decays the records of requests that went without a drafter, so that one that did badly is tried again."""
        self._records[3:, drafter, rows] *= _REQUEST_FADE

    def observe(self, tests: Tests, rows: Ints) -> None:
        """`rows` has the row of each request of the step."""
        rows = rows[tests.indices]
        groups, hits, firsts = self._group(tests.drafters, rows), tests.hits, tests.ranks == 0
        bins = groups * len(_CENTRES) + CONFIDENCE_EDGES.searchsorted(tests.confidences, "right")

        records, own = self._records.reshape(5, -1), tests.drafters * len(self._is_greedy) + rows
        records[:3, own] *= _REQUEST_FADE
        ones, first_hits = np.ones(len(own)), firsts & hits
        added = np.concatenate((ones, hits, self._rates.take(bins), firsts, first_hits))
        np.add.at(records.ravel(), (self._record_starts + own).ravel(), added)
        records[3:, own] *= _REQUEST_FADE

        _average(self._rates, self._rate_weights, bins, ones, hits, _BIN_MEMORY)
        _average(self._means, self._mean_weights, groups, firsts, first_hits, _MEAN_MEMORY)
        # Only a node with several children tests the runners-up.
        errors = (hits & ~firsts) - self._runners_up[groups] * (tests.ranks == 1)
        num_tests = np.bincount(groups, firsts, len(self._means))
        self._runners_up += np.bincount(groups, errors, len(self._means)) / np.maximum(self._mean_weights, num_tests)
        if np.count_nonzero(tests.excesses):
            bins = groups * self._trusts.shape[1] + _TRUST_EDGES.searchsorted(tests.probabilities)
            gained = (hits - tests.modelled) * (tests.excesses > 0)
            _average(self._trusts, self._trust_weights, bins, tests.excesses, gained, _TRUST_MEMORY)
            self._trusts = np.maximum(np.minimum(self._trusts, 1 + _TRUST_SLACK), -_TRUST_SLACK)

    def _group(self, drafter: Ints | int, rows: Ints) -> Ints:
        return 2 * drafter + self._is_greedy[rows]


def _average(
    averages: Floats, weights: Floats, bins: Ints, stakes: np.ndarray, outcomes: np.ndarray, memory: float
) -> None:
    """Moves running averages of outcomes over stakes, in place. `bins` index them as flat arrays."""
    averages, weights = averages.ravel(), weights.ravel()
    added = np.bincount(bins, stakes, len(averages))
    np.minimum(weights + added, memory, out=weights)
    averages += (np.bincount(bins, outcomes, len(averages)) - added * averages) / np.maximum(weights, added)
