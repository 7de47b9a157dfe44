"""Measures a model's cost curve at start, and keeps it on disk for the next start."""

import contextlib
import hashlib
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from outrider.core.batch import SequenceInput
from outrider.core.block_manager import BLOCK_SIZE
from outrider.models.config import ModelConfig
from outrider.runner.base import ModelRunner
from outrider.speculative.goodput.cost_model import KNOTS, CostModel
from outrider.speculative.profile_text import choose_profile_tokens

_FORMAT_VERSION = 2
_MAX_AGE = 7 * 86400
_REPEATS = 3
_MAX_TOKENS = 512
_COMPUTE_BOUND = 2.5  # once a pass costs this many times the smallest, at 32 tokens or more, the rest is a line
_SLOW_PASS = 1.0  # seconds; a slower one ends the profile whatever it has seen
_MAX_WAITING, _NEGLIGIBLE_WAIT = 0.1, 0.02  # for a core: as a share of the time, and in seconds
_TOLERANCE, _JITTER = 1.25, 0.0005  # between two timings of one pass: as a ratio, and in seconds
_CHECKED_SIZES, _MAX_CHECKED_PASS = (1, 16), 0.25  # one for memory's speed and one for arithmetic's, unless it is slow
_MAX_NOISY_STARTS = 3


@dataclass(frozen=True)
class _Profile:
    curve: list[float]
    probed: dict[int, float]  # by batch tokens: the fastest of a few repeated passes; it may differ from the curve's
    noisy_starts: int  # whose timings it combines; 0 if it was measured on a quiet machine

    @property
    def is_settled(self) -> bool:
        return not 0 < self.noisy_starts < _MAX_NOISY_STARTS

    def improved_by(self, other: "_Profile") -> "_Profile":
        probed = {
            num_tokens: min(seconds, self.probed.get(num_tokens, seconds))
            for num_tokens, seconds in other.probed.items()
        }
        return _Profile(list(map(min, self.curve, other.curve)), probed, self.noisy_starts + other.noisy_starts)


class CoreWait:
    """How long this process's threads have stood ready to run without a core. Only Linux tells; elsewhere it is 0."""

    def __init__(self) -> None:
        self._started, self._before = time.perf_counter(), _read_run_delays()

    def share(self) -> float:
        """Returns the share of the time since construction that the longest-waiting thread spent waiting."""
        delays = _read_run_delays().items()
        longest = max((delay - self._before.get(thread, 0) for thread, delay in delays), default=0)
        return longest / (time.perf_counter() - self._started) if longest > _NEGLIGIBLE_WAIT else 0.0


@dataclass(frozen=True)
class Profiler:
    hardware: str  # everything about the machine that the time of a forward pass depends on
    max_model_len: int
    state_dir: Path | None
    padded_sizes: tuple[int, ...] = ()
    encode: Callable[[str], Sequence[int]] | None = None  # the target's tokenizer

    def profile(
        self, runner: ModelRunner, config: ModelConfig, num_parameters: int, identity: str, *, is_drafter: bool
    ) -> CostModel:
        """`identity` names whatever its speed depends on, beside the hardware and the config.

        `num_parameters` counts those that one token reads, so only the experts that it chooses.
        """
        sizes = runner, min(config.max_positions, self.max_model_len)
        tokens = choose_profile_tokens(config, self.encode)
        max_reads = 1 + config.num_idle_parameters / num_parameters
        measure = partial(measure_curve, *sizes, time.perf_counter, tokens, max_reads)
        probe = partial(time_pass, *sizes, tokens=tokens)
        curve = cached_curve(self.state_dir, f"{self.hardware} {config} {identity}", measure, probe)
        cost = initial_cost(curve, config, num_parameters, has_call_overhead=is_drafter)
        cost.padded_sizes = self.padded_sizes
        return cost


def is_busy(waiting_share: float) -> bool:
    return waiting_share > _MAX_WAITING


def time_pass(
    runner: ModelRunner,
    num_positions: int,
    num_tokens: int,
    clock: Callable[[], float] = time.perf_counter,
    tokens: Sequence[int] = (0,),
) -> float:
    """Returns the seconds of one forward pass. It overwrites block 0, so the cache must not be in use yet.

    Its sequences are consecutive runs of `tokens`, so each token has the words before it as its context.
    """
    size = min(BLOCK_SIZE, num_positions)
    text = [tokens[index % len(tokens)] for index in range(num_tokens)]
    runs = [text[start : start + size] for start in range(0, num_tokens, size)]
    started = clock()
    runner.execute([SequenceInput(run, 0, [0], len(run)) for run in runs], width=1)
    return clock() - started


def measure_curve(
    runner: ModelRunner,
    num_positions: int,
    clock: Callable[[], float] = time.perf_counter,
    tokens: Sequence[int] = (0,),
    max_reads: float = 1.0,
) -> list[float]:
    """Returns the seconds of a forward pass at each of KNOTS. The largest sizes are extrapolated.

    A large pass of a mixture of experts reads `max_reads` times the weights that one token does. Its curve rises
    steeply and then flattens, so that rise is no sign that arithmetic has taken over.
    """
    probe = partial(time_pass, runner, num_positions, clock=clock, tokens=tokens)
    probe(1)  # pays for what is set up on first use
    seconds: list[float] = []
    for num_tokens in KNOTS:
        seconds.append(probe(num_tokens))
        is_linear = num_tokens >= 32 and seconds[-1] > _COMPUTE_BOUND * max_reads * min(seconds)
        if is_linear or num_tokens == _MAX_TOKENS or (num_tokens > 1 and seconds[-1] > _SLOW_PASS):
            break
    for _ in range(_REPEATS - 1 if seconds[-1] < _SLOW_PASS else 0):
        seconds = [min(before, probe(num_tokens)) for num_tokens, before in zip(KNOTS, seconds, strict=False)]

    # Noise only ever adds time, so a pass that took longer than a larger one was disturbed.
    measured = np.minimum.accumulate(seconds[::-1])[::-1].tolist()
    last = len(measured) - 1
    middle = max(0, last - 2)
    slope = (measured[last] - measured[middle]) / (KNOTS[last] - KNOTS[middle])
    slope = max(slope, measured[last] / KNOTS[last] / 2)
    return [*measured, *(measured[last] + slope * (num_tokens - KNOTS[last]) for num_tokens in KNOTS[last + 1 :])]


def cached_curve(
    state_dir: Path | None,
    identity: str,
    measure: Callable[[], list[float]],
    probe: Callable[[int], float] | None = None,
) -> list[float]:
    """`identity` names the hardware and the model, and `probe` times one forward pass of so many tokens.

    A measurement is noisy if its threads waited for cores or its timings do not repeat, and the next start then
    measures again. Noise only ever adds time, so the fastest timings so far stand, and a machine that is never quiet
    settles for them after a few starts. Steady load on a GPU or on the memory shows in neither way, so any start whose
    probes beat the stored ones also measures again. A file that cannot be read or written only costs the measuring.
    """
    if state_dir is None:
        return measure()
    path = state_dir / "profiles" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
    stored = _read_profile(path)
    if stored and stored.is_settled and not _is_beaten(stored, probe):
        return stored.curve
    profile = _take_profile(measure, probe)
    if stored and profile.noisy_starts:
        profile = stored.improved_by(profile)
    _write_profile(path, profile)
    return profile.curve


def initial_cost(curve: list[float], config: ModelConfig, num_parameters: int, *, has_call_overhead: bool) -> CostModel:
    """Attention is too small a part of a short profile to measure, so it starts from the model's shape."""
    layers = [layer for layer in config.layers if layer.delta_net is None]  # a state costs the same at any length
    cached_values = sum(2 * layer.num_kv_heads * layer.head_dim for layer in layers)  # for each token
    products = sum(2 * layer.num_heads * layer.head_dim for layer in layers)  # for each query and key
    slope = (curve[-1] - curve[-2]) / (KNOTS[-1] - KNOTS[-2])
    return CostModel(
        curve,
        per_slot=curve[0] * cached_values / num_parameters,  # read as fast as the weights are
        per_pair=slope * products / num_parameters * 1.5,  # multiplied a little more slowly
        has_call_overhead=has_call_overhead,
    )


def _take_profile(measure: Callable[[], list[float]], probe: Callable[[int], float] | None) -> _Profile:
    wait = CoreWait()
    curve = measure()
    is_noisy, probed = is_busy(wait.share()), {}
    for num_tokens in _CHECKED_SIZES:
        seconds = curve[KNOTS.index(num_tokens)]
        if probe and (num_tokens == 1 or seconds < _MAX_CHECKED_PASS):
            timings = [probe(num_tokens) for _ in range(_REPEATS)]
            is_noisy |= not _repeats(seconds, timings)
            probed[num_tokens] = min(timings)
    return _Profile(curve, probed, int(is_noisy))


def _is_beaten(stored: _Profile, probe: Callable[[int], float] | None) -> bool:
    return probe is not None and any(
        _exceeds(seconds, probe(num_tokens)) for num_tokens, seconds in stored.probed.items() for _ in range(_REPEATS)
    )


def _repeats(seconds: float, timings: list[float]) -> bool:
    return not _exceeds(seconds, min(timings)) and not _exceeds(statistics.median(timings), seconds)


def _exceeds(seconds: float, other: float) -> bool:
    return seconds > other * _TOLERANCE + _JITTER


def _read_profile(path: Path) -> _Profile | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        stored = json.loads(path.read_bytes())
        curve = [float(stored["seconds_by_rows"][str(num_tokens)]) for num_tokens in KNOTS]
        probed = {
            num_tokens: float(stored["probed"][str(num_tokens)])
            for num_tokens in _CHECKED_SIZES
            if str(num_tokens) in stored["probed"]
        }
        is_current = stored["version"] == _FORMAT_VERSION and time.time() - path.stat().st_mtime < _MAX_AGE
        if is_current and all(0 < seconds < math.inf for seconds in curve):
            return _Profile(curve, probed, int(stored["noisy_starts"]))
    return None


def _write_profile(path: Path, profile: _Profile) -> None:
    content = {
        "version": _FORMAT_VERSION,
        "seconds_by_rows": dict(zip(KNOTS, profile.curve, strict=True)),
        "probed": profile.probed,
        "noisy_starts": profile.noisy_starts,
    }
    unfinished = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished.write_text(json.dumps(content))
        unfinished.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def _read_run_delays() -> dict[str, float]:
    """Returns the seconds that each thread has waited for a core, by thread id."""
    delays = {}
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError, ValueError, IndexError):  # it may have ended
                delays[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return delays
