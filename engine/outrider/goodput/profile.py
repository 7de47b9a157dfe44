"""Measures a model's cost curve at start, and keeps it on disk for the next start."""

import contextlib
import hashlib
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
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
_MAX_AGE = 7 * 86400
_REPEATS = 3
_MAX_ROWS = 512
_COMPUTE_BOUND = 2.5  # once a pass costs this many times the smallest, and at least 32 rows are in, the rest is a line
_SLOW_PASS = 1.0  # seconds; a slower one ends the profile whatever it has seen
_MAX_WAITING, _NEGLIGIBLE_WAIT = 0.1, 0.02  # for a core: as a share of the time, and in seconds
_TOLERANCE, _JITTER = 1.25, 0.0005  # between two timings of one pass: as a ratio, and in seconds
_CHECKED_ROWS, _MAX_CHECKED_PASS = (1, 16), 0.25  # one for memory's speed and one for arithmetic's, unless it is slow
_GREEDY = Reading(Sampler(SamplingParams(temperature=0), 0, 0, frozenset()), [], TokenTree(), [])


class CoreWait:
    """How long this process's threads have stood ready to run without a core. Only Linux tells; elsewhere it is 0."""

    def __init__(self) -> None:
        self._started, self._before = time.perf_counter(), _read_run_delays()

    def share(self) -> float:
        """Of the time since this was made, for the thread that waited longest."""
        delays = _read_run_delays().items()
        longest = max((delay - self._before.get(thread, 0) for thread, delay in delays), default=0)
        return longest / (time.perf_counter() - self._started) if longest > _NEGLIGIBLE_WAIT else 0.0


def is_busy(waiting_share: float) -> bool:
    return waiting_share > _MAX_WAITING


def time_pass(
    executor: Executor, num_positions: int, rows: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """It scribbles on block 0, so the cache must not be in use yet."""
    size = min(BLOCK_SLOTS, num_positions)
    counts = [min(size, rows - start) for start in range(0, rows, size)]
    started = clock()
    executor.execute([Segment([0] * count, 0, [0], count, (), _GREEDY) for count in counts])
    return clock() - started


def measure_curve(
    executor: Executor, num_positions: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Seconds a pass at each of KNOTS."""
    probe = partial(time_pass, executor, num_positions, clock=clock)
    probe(1)  # pays for what is set up on first use
    seconds: list[float] = []
    for rows in KNOTS:
        seconds.append(probe(rows))
        is_linear = rows >= 32 and seconds[-1] > _COMPUTE_BOUND * min(seconds)
        if is_linear or rows == _MAX_ROWS or (rows > 1 and seconds[-1] > _SLOW_PASS):
            break
    for _ in range(_REPEATS - 1 if seconds[-1] < _SLOW_PASS else 0):
        seconds = [min(before, probe(rows)) for rows, before in zip(KNOTS, seconds, strict=False)]

    # Noise only ever adds time, so a pass that took longer than a larger one was disturbed.
    measured = np.minimum.accumulate(seconds[::-1])[::-1].tolist()
    last = len(measured) - 1
    middle = max(0, last - 2)
    slope = (measured[last] - measured[middle]) / (KNOTS[last] - KNOTS[middle])
    slope = max(slope, measured[last] / KNOTS[last] / 2)
    return [*measured, *(measured[last] + slope * (rows - KNOTS[last]) for rows in KNOTS[last + 1 :])]


def cached_curve(
    state_dir: Path | None,
    identity: str,
    measure: Callable[[], list[float]],
    probe: Callable[[int], float] | None = None,
) -> list[float]:
    """`identity` names the hardware and the model, and `probe` times one pass of so many rows.

    A curve is kept only if its threads had their cores and its timings repeat. Steady load on a GPU or on the memory
    shows in neither, so a kept curve is also dropped at the first start that beats it: noise only ever adds time.
    A file that cannot be read or written only costs the measuring.
    """
    if state_dir is None:
        return measure()
    path = state_dir / "profiles" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
    stored = _read_curve(path)
    if stored and not any(_exceeds(kept, min(timings)) for kept, timings in _time_again(stored, probe)):
        return stored
    wait = CoreWait()
    curve = measure()
    waiting = wait.share()
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
    if not is_busy(waiting) and all(_repeats(*checked) for checked in _time_again(curve, probe)):
        _write_curve(path, curve, waiting)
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


def _time_again(curve: list[float], probe: Callable[[int], float] | None) -> Iterator[tuple[float, list[float]]]:
    for rows in _CHECKED_ROWS:
        seconds = curve[KNOTS.index(rows)]
        if probe and (rows == 1 or seconds < _MAX_CHECKED_PASS):
            yield seconds, [probe(rows) for _ in range(_REPEATS)]


def _repeats(seconds: float, timings: list[float]) -> bool:
    return not _exceeds(seconds, min(timings)) and not _exceeds(statistics.median(timings), seconds)


def _exceeds(seconds: float, other: float) -> bool:
    return seconds > other * _TOLERANCE + _JITTER


def _read_curve(path: Path) -> list[float] | None:
    """A file that does not say how busy the machine was is not trusted."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        stored = json.loads(path.read_bytes())
        curve = [float(stored["seconds_by_rows"][str(rows)]) for rows in KNOTS]
        is_current = stored["version"] == _FORMAT_VERSION and time.time() - path.stat().st_mtime < _MAX_AGE
        if is_current and not is_busy(stored["waiting"]) and all(0 < seconds < math.inf for seconds in curve):
            return curve
    return None


def _write_curve(path: Path, curve: list[float], waiting: float) -> None:
    content = {"version": _FORMAT_VERSION, "waiting": waiting, "seconds_by_rows": dict(zip(KNOTS, curve, strict=True))}
    unfinished = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished.write_text(json.dumps(content))
        unfinished.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def _read_run_delays() -> dict[str, float]:
    """Seconds, by thread."""
    delays = {}
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError, ValueError, IndexError):  # it may have ended
                delays[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return delays
