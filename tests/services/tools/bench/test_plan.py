from collections import Counter

import numpy as np
import pytest

from outrider_services.tools.bench.plan import make_plan
from outrider_services.tools.bench.settings import Settings


@pytest.mark.parametrize(
    ("options", "num_rows", "shape"),
    [
        ({}, 32, {(1, 1): 12}),
        ({"limit": 13}, 13, {(1, 1): 13}),
        ({"limit": 32, "concurrency": "16"}, 32, {(16, 32): 1}),
        ({"concurrency": "1,2,8"}, 500, {(1, 1): 12, (2, 4): 6, (8, 16): 3}),
        ({"concurrency": "1,4", "rounds": "5,2", "per_client": 3}, 500, {(1, 3): 5, (4, 12): 2}),
    ],
)
def test_closed_loop_rounds_scale_with_the_clients_and_take_fresh_rows(options, num_rows, shape):
    plan = make_plan(Settings(**options), num_rows)
    assert Counter((planned.clients, len(planned.requests)) for planned in plan) == shape
    numbers = [request.number for planned in plan for request in planned.requests]
    assert numbers == list(range(len(numbers)))


def test_poisson_arrivals_follow_each_stage_of_a_ramp():
    (planned,) = make_plan(Settings(rate="10,40", duration="400,100", rounds="1"), 1)
    for stage, (rate, start, end) in zip(planned.loads, [(10, 0, 400), (40, 400, 500)], strict=True):
        arrivals = [request.arrival for request in planned.requests if request.load == stage]
        gaps = np.diff([start, *arrivals])
        assert gaps.min() > 0 and arrivals[-1] < end
        assert (gaps.mean(), gaps.std()) == pytest.approx((1 / rate, 1 / rate), rel=0.08)


def test_arrivals_depend_on_the_seed_and_the_round():
    def arrivals(seed):
        plan = make_plan(Settings(rate="1", seed=seed), 1)
        return [[request.arrival for request in planned.requests] for planned in plan]

    assert arrivals(1) == arrivals(1) != arrivals(2)
    assert arrivals(1)[0] != arrivals(1)[1]
