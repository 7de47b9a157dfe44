"""The gate's verdicts on simulated comparisons."""

import numpy as np
import pytest

from outrider_learning import gate
from outrider_learning.speed_ratio import Work


def count_verdicts(prompts, gain, *, is_in_use=True, saves_time=True):
    """Returns how often a candidate wins, and how often it is rolled back. It is right `gain` more often."""
    rng, wins, losses, trials = np.random.default_rng(0), 0, 0, 400
    for _ in range(trials):
        # Both drafts share the lengths and the difficulty, as they do a shift in traffic.
        lengths, difficulty = rng.geometric(1 / 60, prompts) + 8, rng.uniform(0.5, 0.9, prompts)
        hits = [rng.binomial(lengths, difficulty + shift) * 1.0 for shift in (gain, 0)]
        timed = hits if saves_time else [rng.binomial(lengths, difficulty) for _ in hits]
        steps = [lengths - each * (0.9 if is_in_use else 0.02) for each in (*timed, 0)]
        comparison = gate.add_speed(gate.compare(*hits, lengths), *(list(map(Work, lengths, each)) for each in steps))
        wins, losses = wins + gate.wins(comparison), losses + gate.clearly_loses(comparison)
    return wins / trials, losses / trials


@pytest.mark.parametrize("is_in_use", [True, False])
@pytest.mark.parametrize("prompts", [4, 8, 64])
def test_an_equal_candidate_is_promoted_at_most_one_time_in_twenty(prompts, is_in_use):
    assert count_verdicts(prompts, 0, is_in_use=is_in_use)[0] <= 0.05


@pytest.mark.parametrize("is_in_use", [True, False])
def test_a_better_draft_is_promoted_and_only_a_worse_one_rolled_back(is_in_use):
    equal, better, worse = (count_verdicts(32, gain, is_in_use=is_in_use) for gain in (0, 0.06, -0.1))
    assert equal[1] < 0.02
    assert better[0] > 0.97
    assert worse[0] == 0 and worse[1] > 0.97


def test_a_draft_in_use_must_be_faster_and_not_only_right_more_often():
    """So it is when all of its gain is on tokens that `lookup` has already."""
    assert count_verdicts(32, 0.06, saves_time=False)[0] <= 0.05


def test_three_prompts_prove_nothing():
    assert not gate.wins(gate.compare(np.full(3, 50.0), np.full(3, 10.0), [60] * 3))
