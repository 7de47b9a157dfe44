import numpy as np
import pytest

from outrider_learning.speed_ratio import Work, paired_ratio, student_t95
from outrider_services.tools.bench.stats import percentiles


@pytest.mark.parametrize(("degrees", "tabled"), [(1, 12.706), (2, 4.303), (5, 2.571), (11, 2.201), (1000, 1.962)])
def test_student_t_matches_the_tables(degrees, tabled):
    assert student_t95(degrees) == pytest.approx(tabled, abs=1e-3)


def test_percentiles_interpolate():
    result = percentiles([3.0, 1.0, 2.0])
    assert (result.p50, result.p99) == pytest.approx((2.0, 2.98))
    assert percentiles([]) is None


def test_the_ratio_is_of_pooled_speeds():
    ratio = paired_ratio([(Work(10, 1), Work(10, 4)), (Work(90, 9), Work(90, 11))])
    assert ratio.value == pytest.approx(1.5)
    assert ratio.low < 1.5 < ratio.high


def test_drift_that_hits_both_arms_cancels():
    ratio = paired_ratio([(Work(64, drift), Work(64, 2 * drift)) for drift in (1.0, 3.0, 0.5, 7.0)])
    assert (ratio.low, ratio.value, ratio.high) == pytest.approx((2, 2, 2))


def test_too_few_rounds_give_no_interval():
    assert paired_ratio([]) is None
    ratio = paired_ratio([(Work(4, 1), Work(2, 1)), (Work(0, 0), Work(2, 1))])
    assert (ratio.value, ratio.low, ratio.high, ratio.rounds) == (pytest.approx(2), None, None, 1)


@pytest.mark.parametrize("rounds", [3, 12])
def test_the_interval_covers_the_truth_95_times_in_100(rounds):
    generator = np.random.default_rng(0)
    covered = 0
    for _ in range(2000):
        drift = generator.lognormal(0, 0.2, (rounds, 1))
        seconds = drift * generator.lognormal(0, 0.05, (rounds, 2)) * [1, 1.5]
        ratio = paired_ratio([(Work(64, ours), Work(64, theirs)) for ours, theirs in seconds])
        covered += ratio.low <= 1.5 <= ratio.high
    assert 0.93 < covered / 2000 < 0.97
