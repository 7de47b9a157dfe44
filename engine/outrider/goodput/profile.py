"""Measures a model's cost curve at start, and keeps it on disk for the next start."""

import contextlib
import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from outrider.batch import Segment
from outrider.cache.blocks import BLOCK_SLOTS
from outrider.executor import Executor
from outrider.goodput.cost import KNOTS, PassCost
from outrider.models.config import ModelConfig
from outrider.params import SamplingParams
from outrider.sampling import Reading, Sampler
from outrider.tree import TokenTree

_FORMAT_VERSION = 1
_MAX_AGE = 7 * 86400  # a profile taken on a busy machine must not last for ever
_REPEATS = 3
_MAX_ROWS = 512
_COMPUTE_BOUND = 2.5  # once a pass costs this many times the smallest, and at least 32 rows are in, the rest is a line
_SLOW_PASS = 1.0  # seconds; a slower one ends the profile whatever it has seen
_GREEDY = Reading(Sampler(SamplingParams(temperature=0), 0, 0, frozenset()), [], TokenTree(), [])


def measure_curve(
    executor: Executor, num_positions: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Seconds a pass at each of KNOTS. It scribbles on block 0, so the cache must not be in use yet."""
    size = min(BLOCK_SLOTS, num_positions)

    def time_pass(rows: int) -> float:
        counts = [min(size, rows - start) for start in range(0, rows, size)]
        started = clock()
        executor.execute([Segment([0] * count, 0, [0], count, (), _GREEDY) for count in counts])
        return clock() - started

    time_pass(1)  # pays for what is set up on first use
    seconds: list[float] = []
    for rows in KNOTS:
        seconds.append(time_pass(rows))
        is_linear = rows >= 32 and seconds[-1] > _COMPUTE_BOUND * min(seconds)
        if is_linear or rows == _MAX_ROWS or (rows > 1 and seconds[-1] > _SLOW_PASS):
            break
    for _ in range(_REPEATS - 1 if seconds[-1] < _SLOW_PASS else 0):
        seconds = [min(before, time_pass(rows)) for rows, before in zip(KNOTS, seconds, strict=False)]

    # Noise only ever adds time, so a pass that took longer than a larger one was disturbed.
    measured = np.minimum.accumulate(seconds[::-1])[::-1].tolist()
    last = len(measured) - 1
    middle = max(0, last - 2)
    slope = (measured[last] - measured[middle]) / (KNOTS[last] - KNOTS[middle])
    slope = max(slope, measured[last] / KNOTS[last] / 2)
    return [*measured, *(measured[last] + slope * (rows - KNOTS[last]) for rows in KNOTS[last + 1 :])]


def cached_curve(state_dir: Path | None, identity: str, measure: Callable[[], list[float]]) -> list[float]:
    """`identity` names the hardware and the model. A file that cannot be read or written only costs the measuring."""
    if state_dir is None:
        return measure()
    path = state_dir / "profiles" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        curve = [float(stored["seconds_by_rows"][str(rows)]) for rows in KNOTS]
        is_current = stored["version"] == _FORMAT_VERSION and time.time() - path.stat().st_mtime < _MAX_AGE
        if is_current and all(0 < seconds < math.inf for seconds in curve):
            return curve
    curve = measure()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(
            json.dumps({"version": _FORMAT_VERSION, "seconds_by_rows": dict(zip(KNOTS, curve, strict=True))})
        )
        partial.replace(path)
    return curve


def initial_cost(curve: list[float], config: ModelConfig, num_parameters: int, *, may_hop: bool) -> PassCost:
    """Attention is too small a part of a short profile to measure, so it starts from the model's shape."""
    per_layer = 2 * config.num_layers * config.head_dim / num_parameters
    slope = (curve[-1] - curve[-2]) / (KNOTS[-1] - KNOTS[-2])
    return PassCost(
        curve,
        per_slot=curve[0] * per_layer * config.num_kv_heads,  # read as fast as the weights are
        per_pair=slope * per_layer * config.num_heads * 1.5,  # multiplied a little more slowly
        may_hop=may_hop,
    )
