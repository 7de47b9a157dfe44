"""The controller's two estimates, of time and of acceptance, and the tree that it merges."""

import json
import math
import os
import subprocess
import sys
import time
from itertools import cycle

import numpy as np
import pytest

from outrider import Engine
from outrider.core.batch import BatchShape
from outrider.speculative.goodput.cost_model import KNOTS, CostModel
from outrider.speculative.profiler import cached_curve
from outrider.tree import ROOT, TokenTree
from tests.engine.speculative.one_request import MODEL, ROW, Merged, create_acceptance
from tests.engine.speculative.simulator import CPU, Simulation

CURVE = [CPU.target(BatchShape(rows, 0, 0)) for rows in KNOTS]


def shape_of(sequences):
    return BatchShape.of_arrays(*np.array(sequences).T)


def chain(tokens, confidence):
    return TokenTree(list(tokens), list(range(ROOT, len(tokens) - 1)), [confidence] * len(tokens))


@pytest.mark.parametrize("rows", [1, 6, 16, 28, 100, 288])
def test_profile_is_flat_and_then_linear(rows):
    shape = BatchShape(rows, 0, 0)
    assert Simulation(CPU, noise=0.01).controller.target.predict(shape) == pytest.approx(CPU.target(shape), rel=0.06)


def test_live_steps_correct_a_wrong_profile():
    cost, rng = CostModel([1.5 * seconds for seconds in CURVE], per_slot=3e-6, per_pair=8e-7), np.random.default_rng(0)
    shapes = [shape_of([(rng.integers(1, 9), rng.integers(3000))] * rng.integers(1, 9)) for _ in range(600)]
    for shape in shapes[:500]:
        cost.observe([shape], CPU.target(shape) * rng.lognormal(0, 0.03))
    predicted = [cost.predict(shape) for shape in shapes[500:]]
    np.testing.assert_allclose(predicted, [CPU.target(shape) for shape in shapes[500:]], rtol=0.08)


def test_what_no_step_measures_does_not_wander_off():
    cost, rng = CostModel(CURVE, CPU.target.per_slot, CPU.target.per_pair), np.random.default_rng(0)
    for step in range(40_000):
        shape = shape_of([(1, 100 + step % 100)] if step % 100 else [(100, 0)])
        cost.observe([shape], CPU.target(shape) * rng.lognormal(0, 0.05) * (3 if rng.random() < 0.01 else 1))
    shapes = [shape_of([sequence]) for sequence in ((1, 0), (1, 4000), (16, 0), (32, 100), (4096, 0))]
    np.testing.assert_allclose([cost.predict(shape) for shape in shapes], list(map(CPU.target, shapes)), rtol=0.3)


def test_one_stall_does_not_bend_the_curve():
    cost, shape = CostModel(CURVE, 5e-6, 4e-7), BatchShape(16, 0, 0)
    for seconds in [CURVE[5]] * 20 + [30.0]:
        cost.observe([shape], seconds)
    assert cost.predict(shape) == pytest.approx(CURVE[5], rel=0.1)


def test_profile_is_cached_by_hardware_and_model(tmp_path):
    other = [2 * seconds for seconds in CURVE]
    assert cached_curve(tmp_path, "one", lambda: CURVE) == CURVE
    assert cached_curve(tmp_path, "one", lambda: other) == CURVE
    assert cached_curve(tmp_path, "two", lambda: other) == other


@pytest.mark.parametrize("damage", ["cut", "list", "negative", "version", "old", "unchecked"])
def test_unusable_profile_is_measured_again(tmp_path, damage):
    cached_curve(tmp_path, "one", lambda: CURVE)
    [path] = tmp_path.glob("profiles/*")
    stored = json.loads(path.read_text())
    contents = {
        "cut": path.read_text()[:40],
        "list": "[]",
        "negative": json.dumps(stored | {"seconds_by_rows": dict.fromkeys(map(str, KNOTS), -1)}),
        "version": json.dumps(stored | {"version": 3}),
        "unchecked": json.dumps({name: stored[name] for name in ("version", "seconds_by_rows")}),
    }
    path.write_text(contents[damage]) if damage in contents else os.utime(path, (0, 0))
    assert cached_curve(tmp_path, "one", lambda: [1.0] * len(KNOTS)) == [1.0] * len(KNOTS)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how long a thread waited for a core")
def test_a_profile_that_shared_its_core_is_used_for_that_start_only(tmp_path):
    def measure():
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
        return CURVE

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    command = [sys.executable, "-u", "-c", "print()\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            assert cached_curve(tmp_path, "one", measure) == CURVE
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)
    assert start(tmp_path, 2) == 2


def start(folder, slowdown, again=None):
    """On a device that runs so many times slower than CURVE. Returns the slowdown of the curve that is used."""
    factors = cycle(again or [slowdown])

    def probe(rows):
        return CURVE[KNOTS.index(rows)] * next(factors)

    return cached_curve(folder, "one", lambda: [slowdown * seconds for seconds in CURVE], probe)[0] / CURVE[0]


@pytest.mark.parametrize("again", [[1], [2, 4, 5]], ids=["the load ended", "the load varies"])
def test_a_profile_whose_timings_do_not_repeat_is_not_kept(tmp_path, again):
    assert [start(tmp_path, 2, again), start(tmp_path, 1.9)] == [2, pytest.approx(1.9)]


@pytest.mark.parametrize("again", [[1], [3, 6, 7]], ids=["probes are always faster", "the load always varies"])
def test_a_machine_that_is_never_quiet_settles_for_the_best_of_three_starts(tmp_path, again):
    used = [start(tmp_path, slowdown, again) for slowdown in (4, 2, 3, 1.5, 1.5)]
    assert used == [4, 2, 2, 2, 2]
    assert start(tmp_path, 0.5) == 0.5


def test_a_profile_taken_under_steady_load_gives_way_to_a_faster_one_and_never_to_a_slower(tmp_path):
    assert [start(tmp_path, slowdown) for slowdown in (2, 4, 1, 2)] == [2, 2, 1, 1]


def test_engine_keeps_a_profile_for_each_model_and_starts_without_a_writable_folder(target, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.speculative.profiler._MAX_WAITING", math.inf)  # the tests' machine may be busy
    monkeypatch.setattr("outrider.speculative.profiler._JITTER", math.inf)
    first = Engine(target, target, state_dir=tmp_path).stats()["controller"]["costs"]
    assert Engine(target, target, state_dir=tmp_path).stats()["controller"]["costs"] == first
    (tmp_path / "file").touch()
    assert Engine(target, state_dir=tmp_path / "file").stats()["controller"]["costs"]["target"]


@pytest.mark.parametrize("confidence", [0.2, 0.99])
def test_acceptance_is_not_biased_by_the_cut_off_at_a_rejection(confidence):
    """Accepted over drafted would read 0.39 here."""
    acceptance, rng, step = create_acceptance(), np.random.default_rng(0), Merged(model=chain([1] * 5, confidence))
    means, probabilities = [], []
    for _ in range(60):
        acceptance.start(0, is_greedy=False)
        for _ in range(40):
            step.teach(acceptance, [1] * min(5, rng.geometric(0.3) - 1) + [2])
        means.append(acceptance.means(MODEL, ROW))
        probabilities.append(acceptance.probabilities(MODEL, ROW, np.array([[confidence]])))
    assert np.mean(means[10:]) == pytest.approx(0.7, abs=0.03)
    assert np.mean(probabilities[10:]) == pytest.approx(0.7, abs=0.03)


def test_a_requests_own_record_shifts_its_estimate():
    acceptance, step = create_acceptance(num_rows=2), Merged(model=chain([1], 0.5))
    for _ in range(20):
        step.teach(acceptance, [1, 1], row=0)
        step.teach(acceptance, [2], row=1)
    [lucky], [unlucky] = acceptance.probabilities(MODEL, np.arange(2), np.full((2, 1), 0.5))
    assert lucky > 0.75
    assert unlucky < 0.25


def test_a_right_token_below_a_wrong_one_is_not_tested():
    tree = TokenTree([1, 2, 3, 4, 5], [ROOT, 0, 1, 2, 3], [0.5] * 5)
    taught = [Merged(model=tree).teach(create_acceptance(), [7, *later]) for later in ([], [2, 3, 4, 5, 6])]
    assert taught[0].describe(MODEL) == taught[1].describe(MODEL) != create_acceptance().describe(MODEL)


def test_two_drafters_trees_merge_into_one():
    lookup = chain([5, 6, 7], 0.55)
    merged = Merged(lookup, TokenTree([5, 8, 9], [ROOT, ROOT, 0], [0.9, 0.06, 0.3]))
    assert merged.paths == [[5], [5, 6], [5, 6, 7], [8], [5, 9]]
    # The model is surer of 5. It also doubts 6, which brings that from 0.56 down to 0.47.
    ratios = np.divide(merged.path_probabilities[:3], Merged(lookup).path_probabilities)
    np.testing.assert_allclose(ratios, np.array([1, 0.47 / 0.56, 0.47 / 0.56]) * 0.9 / 0.56, rtol=0.02)


@pytest.mark.parametrize(
    ("since", "paths"), [([5], [[6], [6, 7], [9]]), ([5, 6], [[7]]), ([8], [[6]]), ([5, 6, 7], []), ([4, 6], [])]
)
def test_a_tree_that_was_drafted_a_step_ahead_goes_on_from_what_that_step_emitted(since, paths):
    tree = TokenTree([5, 6, 7, 9, 8, 6], [ROOT, 0, 1, 0, ROOT, 4], [0.5] * 6)
    assert Merged(tree, since=since).paths == paths
