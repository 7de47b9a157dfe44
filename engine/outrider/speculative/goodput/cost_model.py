"""Predicts how long a model's forward passes take, from a curve that is profiled at start and updated at each step."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Self, TypeVar

import numpy as np

from outrider.core.batch import BatchShape, Floats, Ints, pad_size

Amount = TypeVar("Amount", float, Floats)

# The curve is linear between these batch sizes, in tokens. They are densest where memory-bound turns compute-bound.
# A CPU computes tiles of 6 or 12 tokens, so its time can jump by half just past each of those.
KNOTS = (1, 2, 4, 6, 7, 8, 12, 13, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096)
_KNOTS = np.array(KNOTS, dtype=np.float64)
_PER_SLOT, _PER_PAIR, _PER_CALL = range(len(KNOTS), len(KNOTS) + 3)

# Standard deviations, relative to each value. Load on the machine changes the speed of its memory and of its
# arithmetic far more than anything else about the curve.
_INITIAL_SPEEDS, _INITIAL_SHAPE, _INITIAL_EXTRAS = 0.2, 0.08, 0.5
_DRIFT_SPEEDS, _DRIFT_SHAPE, _DRIFT_EXTRAS = 0.025, 0.004, 0.01  # for each step
_RETURN = 0.0005  # towards the profile at each step, so that values which no step measures do not wander off
_DRIFT_PERIOD = 8  # steps between updates of the drift's direction
_OCTAVES = np.log2(_KNOTS)
_NEARNESS = np.exp(-(((_OCTAVES[:, None] - _OCTAVES) / 1.5) ** 2))  # neighbouring knots move together
_INITIAL_CALL, _INITIAL_CALL_DEVIATION = 0.02, 4.0  # a call's overhead and its deviation, in one-token passes
_CHEAP = 1.25
_NOISE = 0.06
_MAX_SURPRISE = 2.5  # deviations; a stall must not bend the curve


@cache
def _tabulate_padding(padded_sizes: tuple[int, ...], count: int) -> Ints:
    return np.array([pad_size(padded_sizes, num_tokens) for num_tokens in range(count)])


def _locate(num_tokens: int) -> tuple[int, float]:
    """Returns the knot above so many tokens, and how far they are on the way to it from the one below."""
    upper = min(bisect_right(KNOTS, num_tokens, 1), len(KNOTS) - 1)
    return upper, (num_tokens - KNOTS[upper - 1]) / (KNOTS[upper] - KNOTS[upper - 1])


class CostModel:
    """seconds = curve(batch tokens) + per_slot * slots read + per_pair * (token, slot) pairs, plus per_call a step.

    This is linear in its unknowns, so a Kalman filter tracks them.
    """

    window: float = math.inf  # the most tokens of a context that the model attends to
    parallel_levels = 0  # if not 0, a drafter's one pass a step gives so many levels of a tree
    padded_sizes: tuple[int, ...] = ()  # the numbers of batch tokens that its back end pads a pass to

    _by_size: Floats

    def __init__(
        self, curve: Sequence[float], per_slot: float, per_pair: float, *, has_call_overhead: bool = False
    ) -> None:
        """`curve` has the seconds at each of KNOTS. Over a network, a call's overhead may be that of several passes."""
        self._values = np.array([*curve, per_slot, per_pair, curve[0] * _INITIAL_CALL * has_call_overhead])
        self._profile = self._values.copy()
        self._floor = self._values / 8
        self._call_scale = curve[0] if has_call_overhead else 0.0
        self._num_observed = 0
        self._publish()
        self._covariance = self._spread(_INITIAL_SPEEDS, _INITIAL_SHAPE, _INITIAL_EXTRAS, _INITIAL_CALL_DEVIATION)

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> Self:
        """Takes what `describe` returned."""
        curve, per_call = [described["seconds_by_rows"][str(knot)] for knot in KNOTS], described["per_call"]
        cost = cls(curve, described["per_slot"], described["per_pair"], has_call_overhead=per_call > 0)
        cost._values[_PER_CALL] = cost._profile[_PER_CALL] = cost.per_call = per_call
        return cost

    def pad(self, num_tokens: int) -> int:
        return pad_size(self.padded_sizes, num_tokens)

    def predict_curve(self, first: int, count: int, context: float, *, pads: bool = False) -> Floats:
        """Returns [count + 1] seconds: for `first` batch tokens, and for each added one that sees `context` slots."""
        added = np.arange(count + 1.0)
        if first + count >= len(self._by_size):
            self._by_size = np.interp(
                np.arange(1 << max(first + count, *self.padded_sizes, 0).bit_length()), _KNOTS, self._curve, left=0
            )
        seconds: Floats = self._by_size[first : first + count + 1]
        if pads:
            seconds = self._by_size.take(
                _tabulate_padding(self.padded_sizes, len(self._by_size))[first : first + count + 1], mode="clip"
            )
        return seconds + added * (min(context, self.window) * self.per_pair)

    def attention(self, shape: BatchShape) -> float:
        return shape.num_slots * self.per_slot + shape.num_pairs * self.per_pair

    def predict(self, shape: BatchShape) -> float:
        upper, share = _locate(pad_size(self.padded_sizes, shape.num_tokens))
        return self.curve[upper - 1] * (1 - share) + self.curve[upper] * share + self.attention(shape)

    def prefill_seconds(self, num_tokens: Amount, context: Amount) -> Amount:
        """Returns the time to prefill the last `num_tokens` of a context."""
        seconds: Amount = self._per_prefill_token + self.per_pair * (np.minimum(context, self.window) - num_tokens / 2)
        return num_tokens * seconds

    def max_cheap_tokens(self) -> int:
        """Returns the most batch tokens in a forward pass that takes little longer than one token's."""
        return KNOTS[int(np.searchsorted(self._curve, self._curve[0] * _CHEAP, side="right")) - 1]

    def observe(self, passes: Sequence[BatchShape], seconds: float) -> None:
        """Learns from the time that one step's passes took together."""
        features = np.zeros(len(self._values))
        for shape in passes:
            upper, share = _locate(shape.num_tokens)
            features[upper - 1] += 1 - share
            features[upper] += share
            features[_PER_SLOT] += shape.num_slots
            features[_PER_PAIR] += shape.num_pairs
        features[_PER_CALL] = 1
        self._values += (self._profile - self._values) * _RETURN
        self._covariance *= 1 - 2 * _RETURN
        predicted = float(features @ self._values)
        if self._num_observed % _DRIFT_PERIOD == 0:
            self._drift = self._spread(_DRIFT_SPEEDS, _DRIFT_SHAPE, _DRIFT_EXTRAS, _DRIFT_SPEEDS)
        self._num_observed += 1
        self._covariance += self._drift
        influence = self._covariance @ features
        variance = float(features @ influence) + (_NOISE * predicted) ** 2
        # A surprise beyond the limit counts as a noisier measurement.
        variance *= max(1.0, abs(seconds - predicted) / (_MAX_SURPRISE * variance**0.5))
        self._values = np.maximum(self._values + influence * ((seconds - predicted) / variance), self._floor)
        self._covariance -= influence[:, None] * (influence / variance)
        self._publish()

    def describe(self) -> dict[str, object]:
        return {
            "seconds_by_rows": dict(zip(map(str, KNOTS), self.curve, strict=True)),
            "per_slot": self.per_slot,
            "per_pair": self.per_pair,
            "per_call": self.per_call,
        }

    def _publish(self) -> None:
        # The curve must never fall. Where knots disagree the larger batches win, since they are the ones being run.
        self._curve = self._values[: len(KNOTS)] = np.minimum.accumulate(self._values[len(KNOTS) - 1 :: -1])[::-1]
        self._by_size = np.empty(0)  # the curve at every number of tokens, filled in when it is needed
        self.curve: list[float] = self._curve.tolist()
        self.per_slot: float = float(self._values[_PER_SLOT])
        self.per_pair: float = float(self._values[_PER_PAIR])
        self.per_call: float = float(self._values[_PER_CALL])
        self._per_prefill_token = self.curve[KNOTS.index(1024)] / 1024  # a draft prefills so many in one pass

    def _spread(self, speeds: float, shape: float, extras: float, call: float) -> Floats:
        """Returns the covariance of a change in the values, as [values, values]."""
        # Slower arithmetic acts as more tokens would, which moves the bend. The part that is constant is memory time.
        arithmetic = self._values.copy()
        arithmetic[: len(KNOTS)] = np.minimum(_KNOTS * np.gradient(self._curve, _KNOTS), self._curve)
        arithmetic[_PER_SLOT] = 0
        memory = self._values - arithmetic
        spread: Floats = speeds**2 * (np.outer(arithmetic, arithmetic) + np.outer(memory, memory))
        spread[: len(KNOTS), : len(KNOTS)] += shape**2 * _NEARNESS * np.outer(self._curve, self._curve)
        spread[len(KNOTS) :, len(KNOTS) :] += np.diag((extras * self._values[len(KNOTS) :]) ** 2)
        spread[_PER_CALL, _PER_CALL] += (call * self._call_scale) ** 2
        return spread
