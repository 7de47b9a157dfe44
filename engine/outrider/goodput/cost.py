"""How long a model's passes take: a curve from profiling, kept true by every live step."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from outrider.batch import PassShape

Floats: TypeAlias = NDArray[np.float64]

# The curve is straight between these row counts. They lie closest where it bends, from memory-bound to compute-bound.
KNOTS = (1, 2, 4, 8, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096)
_KNOTS = np.array(KNOTS, dtype=np.float64)
_PER_SLOT, _PER_PAIR, _PER_CALL = range(len(KNOTS), len(KNOTS) + 3)

# Standard deviations, relative to each value. Load on the machine moves the whole curve far more than its shape.
_INITIAL_SCALE, _INITIAL_SHAPE, _INITIAL_EXTRAS = 0.2, 0.08, 0.5
_DRIFT_SCALE, _DRIFT_SHAPE, _DRIFT_EXTRAS = 0.02, 0.006, 0.004
_INITIAL_CALL, _INITIAL_HOP = 0.02, 4.0  # relative to a pass of one row: the guess, and its deviation for a hop
_NOISE = 0.06
_MAX_SURPRISE = 2.5  # deviations; a stall must not bend the curve


class PassCost:
    """seconds = curve(rows) + per_slot * cache slots read + per_pair * (row, slot) pairs, and per_call once a step.

    This is linear in its unknowns, so a Kalman filter tracks them.
    """

    def __init__(self, curve: Sequence[float], per_slot: float, per_pair: float, *, may_hop: bool = False) -> None:
        """`may_hop` says that a call may cost several passes' time, as one over a network does."""
        self._values = np.array([*curve, per_slot, per_pair, curve[0] * _INITIAL_CALL])
        self._floor = self._values / 8
        self._covariance = self._spread(_INITIAL_SCALE, _INITIAL_SHAPE, _INITIAL_EXTRAS)
        self._drift = self._spread(_DRIFT_SCALE, _DRIFT_SHAPE, _DRIFT_EXTRAS)
        if may_hop:
            self._covariance[_PER_CALL, _PER_CALL] += (_INITIAL_HOP * curve[0]) ** 2
            self._drift[_PER_CALL, _PER_CALL] += (_DRIFT_SCALE * curve[0]) ** 2
        self._publish()

    def by_rows(self, first: int, count: int, context: float) -> Floats:
        """Seconds at `first` rows and at each of `count` more, the added ones attending to `context` slots each."""
        added = np.arange(count + 1.0)
        seconds: Floats = np.interp(added + first, _KNOTS, self._curve, left=0)
        return seconds + added * (context * self.per_pair)

    def attention(self, shape: PassShape) -> float:
        return shape.slots * self.per_slot + shape.pairs * self.per_pair

    def predict(self, shape: PassShape) -> float:
        return float(np.interp(shape.rows, _KNOTS, self._curve)) + self.attention(shape)

    def catch_up(self, num_tokens: int, context: int) -> float:
        """Seconds to read the last tokens of a context, in bulk."""
        return num_tokens * (self._per_bulk_row + self.per_pair * (context - num_tokens / 2))

    def observe(self, passes: Sequence[PassShape], seconds: float) -> None:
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
        predicted = float(features @ self._values)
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
        self._curve = np.maximum.accumulate(self._values[: len(KNOTS)])  # no row has a negative price
        self.per_slot: float = float(self._values[_PER_SLOT])
        self.per_pair: float = float(self._values[_PER_PAIR])
        self.per_call: float = float(self._values[_PER_CALL])
        self._per_bulk_row = float(self._curve[KNOTS.index(256)]) / 256

    def _spread(self, scale: float, shape: float, extras: float) -> Floats:
        """A covariance under which neighbouring knots move together."""
        octaves = np.log2(_KNOTS)
        relative: Floats = np.full((len(self._values),) * 2, scale**2)
        relative[: len(KNOTS), : len(KNOTS)] += shape**2 * np.exp(-(((octaves[:, None] - octaves) / 1.5) ** 2))
        relative[len(KNOTS) :, len(KNOTS) :] += extras**2 * np.eye(3)
        relative *= np.outer(self._values, self._values)
        return relative
