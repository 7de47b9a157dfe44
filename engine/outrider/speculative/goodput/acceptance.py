"""How likely a guess is to be accepted, learned from the guesses that were put to the test.

A guess is tested when the target emits a token after its parent, whether or not the guess itself was verified. So
guesses beyond a rejection count neither way, and neither pruning nor the length of a draft biases an estimate.
"""

import math
from bisect import bisect
from collections.abc import Sequence

from outrider.tree import ROOT, TokenTree

# Confidences are binned by their log-odds, since 0.02 against 0.08 matters as much as 0.92 against 0.98.
_LOG_ODDS = [step / 2 for step in range(-9, 10)]
_EDGES = [1 / (1 + math.exp(-log_odds)) for log_odds in _LOG_ODDS]
_CENTRES = [1 / (1 + math.exp(0.25 - log_odds)) for log_odds in (*_LOG_ODDS, 5.0)]

_BIN_PRIOR, _BIN_MEMORY = 6, 400  # in tests: the weight of the drafter's own word, and how far back a bin looks
_MEAN_PRIOR, _MEAN_MEMORY, _INITIAL_MEAN = 2, 800, 0.7
_INITIAL_RUNNER_UP, _RUNNER_UP_WORTH = 0.15, 0.4  # few are verified once a row costs that much
_LOOSE_WEIGHT = 16
_OPTIMISM, _LUCK = 0.4, 0.8  # one test's standard deviation is at most 0.5
_IDLE_FADE = 0.998  # a step
_REQUEST_PRIOR, _ODDS_PRIOR = 8, 4
_REQUEST_FADE = 0.97  # a step; a reply moves between easy and hard passages
_TRUST_EDGES = (0.6, 0.8, 0.95)  # of a guess's own probability: a long match may know what no model does
_TRUST_PRIOR, _TRUST_MEMORY = 2.0, 40.0  # in probability that was at stake
_TRUST_SLACK = 0.5  # beyond 0 and 1, so that luck evens out but a long streak is soon unlearned
_CEILING = 0.999  # keeps a child worth less than its parent


class Calibration:
    """What one drafter's confidences have turned out to mean, over all requests."""

    def __init__(self) -> None:
        self.probabilities = list(_CENTRES)
        self.weights = [_BIN_PRIOR] * len(_CENTRES)
        self.mean = _INITIAL_MEAN  # how often its first choice is right
        self.mean_weight: float = _MEAN_PRIOR
        self.runner_up = _INITIAL_RUNNER_UP  # how often another of its choices is, where it offers several
        self.trusts = [1.0] * (len(_TRUST_EDGES) + 1)  # of what it claims beyond a model, the share that comes true
        self.trust_weights = [_TRUST_PRIOR] * len(self.trusts)

    def loosen(self) -> None:
        """Keeps the estimates, but lets a few tests move them."""
        self.weights = [min(weight, _LOOSE_WEIGHT) for weight in self.weights]
        self.mean_weight = min(self.mean_weight, _LOOSE_WEIGHT)

    def age(self) -> None:
        """For a step without this drafter: traffic may have changed since its last test."""
        if self.mean_weight > _LOOSE_WEIGHT:
            self.mean_weight *= _IDLE_FADE


class Acceptance:
    """One request's estimates for one drafter: the shared calibration, shifted by the request's own recent record."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._odds_factor = 1.0
        self._hits = self._expected_hits = self._tests = 0.0
        self._first_choice_hits = self._first_choice_tests = 0.0
        self._update_mean()

    def probabilities(self, confidences: Sequence[float]) -> list[float]:
        table, factor = self._calibration.probabilities, self._odds_factor
        shared = [table[bisect(_EDGES, confidence)] for confidence in confidences]
        return [_CEILING * factor * chance / (factor * chance + 1 - chance) for chance in shared]

    def optimistic_acceptance(self, row_price: float) -> float:
        """The chance that a level of its tree is right, raised while few tests back it, so that it gets its turn.

        This is held against rivals', so the request's own record counts only beyond what luck explains.
        """
        shared, tests = self._calibration, self._first_choice_tests
        surplus = self._first_choice_hits - shared.mean * tests
        shift = math.copysign(max(0.0, abs(surplus) - _LUCK * math.sqrt(tests)), surplus) / (tests + _REQUEST_PRIOR)
        optimism = _OPTIMISM / math.sqrt(shared.mean_weight + tests)
        runner_up = shared.runner_up * max(0.0, 1 - row_price / _RUNNER_UP_WORTH)
        return min(shared.mean + runner_up + shift + optimism, _CEILING)

    def trust(self, probability: float) -> float:
        return min(max(self._calibration.trusts[bisect(_TRUST_EDGES, probability)], 0.0), 1.0)

    def observe_dispute(self, probability: float, claimed: float, gained: float) -> None:
        """The last two are beyond the chance that a model gave the guess."""
        shared, index = self._calibration, bisect(_TRUST_EDGES, probability)
        weight = shared.trust_weights[index] = min(shared.trust_weights[index] + claimed, _TRUST_MEMORY)
        trust = shared.trusts[index] + (gained - claimed * shared.trusts[index]) / weight
        shared.trusts[index] = min(max(trust, -_TRUST_SLACK), 1 + _TRUST_SLACK)

    def fade(self) -> None:
        """Called for a step without this drafter too, so that a request which was written off is tried again."""
        self._first_choice_hits *= _REQUEST_FADE
        self._first_choice_tests *= _REQUEST_FADE
        self._update_mean()

    def observe(self, tree: TokenTree, emitted: Sequence[int]) -> None:
        self._hits *= _REQUEST_FADE
        self._expected_hits *= _REQUEST_FADE
        self._tests *= _REQUEST_FADE
        shared = self._calibration
        probabilities, weights = shared.probabilities, shared.weights
        depth_of = {ROOT: 0}  # the nodes after which a token was emitted
        tested_children: dict[int, int] = {}
        for node, parent in enumerate(tree.parents):
            if parent not in depth_of:
                continue
            depth = depth_of[parent]
            hit = tree.tokens[node] == emitted[depth]
            if hit and depth + 1 < len(emitted):
                depth_of[node] = depth + 1

            index = bisect(_EDGES, tree.confidences[node])
            self._tests += 1
            self._hits += hit
            self._expected_hits += probabilities[index]
            weights[index] += weights[index] < _BIN_MEMORY
            probabilities[index] += (hit - probabilities[index]) / weights[index]

            if parent not in tested_children:  # siblings are listed best first
                self._first_choice_tests += 1
                self._first_choice_hits += hit
                shared.mean_weight += shared.mean_weight < _MEAN_MEMORY
                shared.mean += (hit - shared.mean) / shared.mean_weight
            else:
                shared.runner_up += (hit - shared.runner_up * (tested_children[parent] == 1)) / shared.mean_weight
            tested_children[parent] = tested_children.get(parent, 0) + 1

        hit_ratio = (self._hits + _ODDS_PRIOR) / (self._expected_hits + _ODDS_PRIOR)
        miss_ratio = (self._tests - self._hits + _ODDS_PRIOR) / (self._tests - self._expected_hits + _ODDS_PRIOR)
        self._odds_factor = hit_ratio / miss_ratio
        self.fade()

    def _update_mean(self) -> None:
        hits = self._first_choice_hits + _REQUEST_PRIOR * self._calibration.mean
        # The chance that the next first choice is right, before its confidence is known.
        self.mean = _CEILING * hits / (self._first_choice_tests + _REQUEST_PRIOR)
