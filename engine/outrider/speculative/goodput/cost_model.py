"""How long a model's passes take: a curve from profiling, kept true by every live step."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from outrider.core.batch import BatchShape

Floats: TypeAlias = NDArray[np.float64]

# The curve is straight between these row counts. They lie closest where it bends, from memory-bound to compute-bound.
KNOTS = (1, 2, 4, 8, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096)
_KNOTS = np.array(KNOTS, dtype=np.float64)
_PER_SLOT, _PER_PAIR, _PER_CALL = range(len(KNOTS), len(KNOTS) + 3)

# Standard deviations, relative to each value. Load on the machine changes the speed of its memory and of its
# arithmetic far more than anything else about the curve.
_INITIAL_SPEEDS, _INITIAL_SHAPE, _INITIAL_EXTRAS = 0.2, 0.08, 0.5
_DRIFT_SPEEDS, _DRIFT_SHAPE, _DRIFT_EXTRAS = 0.025, 0.004, 0.01  # a step
_RETURN = 0.0005  # a step, towards the profile: what no step measures must not wander off
_DRIFT_PERIOD = 8  # steps between updates of the drift's direction
_OCTAVES = np.log2(_KNOTS)
_NEARNESS = np.exp(-(((_OCTAVES[:, None] - _OCTAVES) / 1.5) ** 2))  # neighbouring knots move together
_INITIAL_CALL, _INITIAL_HOP = 0.02, 4.0  # relative to a pass of one row: the guess, and its deviation for a hop
_CHEAP = 1.25
_NOISE = 0.06
_MAX_SURPRISE = 2.5  # deviations; a stall must not bend the curve


class CostModel:
    """seconds = curve(rows) + per_slot * cache slots read + per_pair * (row, slot) pairs, and per_call once a step.

    This is linear in its unknowns, so a Kalman filter tracks them.
    """

    window: float = math.inf  # the most of a context that the model reads
    parallel_levels = 0  # if not 0, a drafter's one pass a step gives so many levels of a tree

    def __init__(self, curve: Sequence[float], per_slot: float, per_pair: float, *, may_hop: bool = False) -> None:
        """`may_hop` says that a step's call has a cost of its own, which over a network may be several passes'."""
        self._values = np.array([*curve, per_slot, per_pair, curve[0] * _INITIAL_CALL * may_hop])
        self._profile = self._values.copy()
        self._floor = self._values / 8
        self._hop_scale = curve[0] if may_hop else 0.0
        self._num_observed = 0
        self._publish()
        self._covariance = self._spread(_INITIAL_SPEEDS, _INITIAL_SHAPE, _INITIAL_EXTRAS, _INITIAL_HOP)

    def by_rows(self, first: int, count: int, context: float) -> Floats:
        """Seconds at `first` rows and at each of `count` more, the added ones attending to `context` slots each."""
        added = np.arange(count + 1.0)
        seconds: Floats = np.interp(added + first, _KNOTS, self._curve, left=0)
        return seconds + added * (min(context, self.window) * self.per_pair)

    def attention(self, shape: BatchShape) -> float:
        return shape.slots * self.per_slot + shape.pairs * self.per_pair

    def predict(self, shape: BatchShape) -> float:
        return float(np.interp(shape.rows, _KNOTS, self._curve)) + self.attention(shape)

    def catch_up(self, num_tokens: int, context: int) -> float:
        """Seconds to read the last tokens of a context, in bulk."""
        return num_tokens * (self._per_bulk_row + self.per_pair * (min(context, self.window) - num_tokens / 2))

    def cheap_rows(self) -> int:
        """The most rows in a pass that takes little longer than one row's."""
        return KNOTS[int(np.searchsorted(self._curve, self._curve[0] * _CHEAP, side="right")) - 1]

    def observe(self, passes: Sequence[BatchShape], seconds: float) -> None:
        """Learns from the time that one step's passes took together."""
        features = np.zeros(len(self._values))
        for shape in passes:
            upper = min(bisect_right(KNOTS, shape.rows), len(KNOTS) - 1)
            share = (shape.rows - KNOTS[upper - 1]) / (KNOTS[upper] - KNOTS[upper - 1])
            features[upper - 1] += 1 - share
            features[upper] += share
            features[_PER_SLOT] += shape.slots
            features[_PER_PAIR] += shape.pairs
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
            "seconds_by_rows": dict(zip(map(str, KNOTS), self._curve.tolist(), strict=True)),
            "per_slot": self.per_slot,
            "per_pair": self.per_pair,
            "per_call": self.per_call,
        }

    def _publish(self) -> None:
        # No row has a negative price. Where knots disagree the larger passes win, since they are the ones being run.
        self._curve = self._values[: len(KNOTS)] = np.minimum.accumulate(self._values[len(KNOTS) - 1 :: -1])[::-1]
        self.per_slot: float = float(self._values[_PER_SLOT])
        self.per_pair: float = float(self._values[_PER_PAIR])
        self.per_call: float = float(self._values[_PER_CALL])
        self._per_bulk_row = float(self._curve[KNOTS.index(256)]) / 256

    def _spread(self, speeds: float, shape: float, extras: float, hop: float) -> Floats:
        """The covariance of a change in the values."""
        # Slower arithmetic acts as more rows would, which moves the bend. What does not grow with rows is memory time.
        arithmetic = self._values.copy()
        arithmetic[: len(KNOTS)] = np.minimum(_KNOTS * np.gradient(self._curve, _KNOTS), self._curve)
        arithmetic[_PER_SLOT] = 0
        memory = self._values - arithmetic
        spread: Floats = speeds**2 * (np.outer(arithmetic, arithmetic) + np.outer(memory, memory))
        spread[: len(KNOTS), : len(KNOTS)] += shape**2 * _NEARNESS * np.outer(self._curve, self._curve)
        spread[len(KNOTS) :, len(KNOTS) :] += np.diag((extras * self._values[len(KNOTS) :]) ** 2)
        spread[_PER_CALL, _PER_CALL] += (hop * self._hop_scale) ** 2
        return spread
