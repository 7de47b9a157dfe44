"""Estimates how likely a draft token is to be accepted, from the draft tokens that were tested.

A draft token is tested when the target emits a token after its parent, whether or not it was itself verified. So draft
tokens beyond a rejection count neither way, and neither pruning nor the length of a draft biases an estimate.
"""

import math
from bisect import bisect
from collections.abc import Sequence

from outrider.tree import ROOT, TokenTree

# Confidences are binned by their log-odds, since 0.02 against 0.08 matters as much as 0.92 against 0.98.
_LOG_ODDS = [step / 2 for step in range(-9, 10)]
_EDGES = [1 / (1 + math.exp(-log_odds)) for log_odds in _LOG_ODDS]
_CENTRES = [1 / (1 + math.exp(0.25 - log_odds)) for log_odds in (*_LOG_ODDS, 5.0)]

_BIN_PRIOR, _BIN_MEMORY = 6, 400  # in tested tokens: the raw confidence's weight, and how far back a bin looks
_MEAN_PRIOR, _MEAN_MEMORY, _INITIAL_MEAN = 2, 800, 0.7
_INITIAL_RUNNER_UP, _RUNNER_UP_MAX_COST = 0.15, 0.4  # few runners-up are verified once a node costs that much
_LOOSE_WEIGHT = 16  # in tested tokens: what an estimate's weight drops to when it may be out of date
_OPTIMISM, _LUCK = 0.4, 0.8  # one test's standard deviation is at most 0.5
_IDLE_FADE = 0.998  # for each step
_REQUEST_PRIOR, _ODDS_PRIOR = 8, 4
_REQUEST_FADE = 0.97  # for each step; a reply moves between easy and hard passages
_TRUST_EDGES = (0.6, 0.8, 0.95)  # of a draft token's own probability: a long match may know what no model does
_TRUST_PRIOR, _TRUST_MEMORY = 2.0, 40.0  # in probability that was at stake
_TRUST_SLACK = 0.5  # beyond 0 and 1, so that luck evens out but a long streak is soon unlearned
_CEILING = 0.999  # keeps a child's path probability below its parent's


class Calibration:
    """Maps one drafter's confidences to the acceptance rates that were measured for them, over all requests."""

    def __init__(self) -> None:
        self.probabilities = list(_CENTRES)  # [bins]: the acceptance rate
        self.weights = [_BIN_PRIOR] * len(_CENTRES)  # [bins]: how many tests each rate stands on
        self.mean = _INITIAL_MEAN  # how often its first choice is right
        self.mean_weight: float = _MEAN_PRIOR
        self.runner_up = _INITIAL_RUNNER_UP  # how often another of its choices is, where it offers several
        self.trusts = [1.0] * (len(_TRUST_EDGES) + 1)  # of what it claims beyond a model, the share that comes true
        self.trust_weights = [_TRUST_PRIOR] * len(self.trusts)

    def loosen(self) -> None:
        """Keeps the estimates but lowers their weights, so that a few tests can move them."""
        self.weights = [min(weight, _LOOSE_WEIGHT) for weight in self.weights]
        self.mean_weight = min(self.mean_weight, _LOOSE_WEIGHT)

    def age(self) -> None:
        """Lowers the mean's weight after a step without this drafter, since the traffic may have changed."""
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
        """Returns the probability that each draft token is accepted, given that its parent is."""
        table, factor = self._calibration.probabilities, self._odds_factor
        shared = [table[bisect(_EDGES, confidence)] for confidence in confidences]
        return [_CEILING * factor * chance / (factor * chance + 1 - chance) for chance in shared]

    def optimistic_acceptance(self, node_cost: float) -> float:
        """Returns the chance that a level of its tree has the right token, raised to explore if tests are few.

        Drafters are compared by this, so the request's own record counts only beyond what luck explains.
        """
        shared, tests = self._calibration, self._first_choice_tests
        surplus = self._first_choice_hits - shared.mean * tests
        shift = math.copysign(max(0.0, abs(surplus) - _LUCK * math.sqrt(tests)), surplus) / (tests + _REQUEST_PRIOR)
        optimism = _OPTIMISM / math.sqrt(shared.mean_weight + tests)
        runner_up = shared.runner_up * max(0.0, 1 - node_cost / _RUNNER_UP_MAX_COST)
        return min(shared.mean + runner_up + shift + optimism, _CEILING)

    def trust(self, probability: float) -> float:
        return min(max(self._calibration.trusts[bisect(_TRUST_EDGES, probability)], 0.0), 1.0)

    def observe_dispute(self, probability: float, claimed: float, gained: float) -> None:
        """`claimed` and `gained` are measured from the probability that a model gave the draft token."""
        shared, index = self._calibration, bisect(_TRUST_EDGES, probability)
        weight = shared.trust_weights[index] = min(shared.trust_weights[index] + claimed, _TRUST_MEMORY)
        trust = shared.trusts[index] + (gained - claimed * shared.trusts[index]) / weight
        shared.trusts[index] = min(max(trust, -_TRUST_SLACK), 1 + _TRUST_SLACK)

    def fade(self) -> None:
        """Decays the request's own record. Idle steps do so too, so that a drafter that did badly is tried again."""
        self._first_choice_hits *= _REQUEST_FADE
        self._first_choice_tests *= _REQUEST_FADE
        self._update_mean()

    def observe(self, tree: TokenTree, emitted: Sequence[int]) -> None:
        """Updates the request's estimates and the shared ones, from an unpruned tree and the tokens of its step."""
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
