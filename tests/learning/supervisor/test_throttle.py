"""The trainer's share of a busy server's time, on a simulated clock."""

import random

import numpy as np
import pytest

from outrider_learning.registry.state import State
from outrider_learning.supervisor.throttle import DutyCycle, choose_share
from tests.learning.rig import training_of


class Machine:
    """Polls as a worker's throttle does. `is_busy` is a function of the time."""

    def __init__(self, share, is_busy=lambda now: True):
        self.now, self.is_busy = 0.0, is_busy
        self.duty_cycle = DutyCycle(lambda: self.is_busy(self.now), lambda: self.now)
        self.duty_cycle.share = share

    def run_job(self, seconds, delay=lambda: 0.0):
        """Returns, after each poll, the running totals of busy time, of the job's part of it, and of the job's time."""
        end, ran_s, rows = self.now + seconds, 0.0, [(0, 0, 0)]
        while self.now < end:
            is_running = self.duty_cycle.may_run(ran_s)
            step = (0.005 if is_running else 0.025) + delay()
            busy_s = step * self.is_busy(self.now + step / 2)
            self.now, ran_s = self.now + step, step * is_running
            rows.append((busy_s, busy_s * is_running, ran_s))
        return np.cumsum(rows, 0).T


def largest_excess(busy, taken, share):
    """Returns the most seconds by which the job exceeded its share in any period."""
    excess = taken - share * busy
    return (excess - np.minimum.accumulate(excess)).max()


@pytest.mark.parametrize("share", [0, 0.00625, 0.05, 0.25, 0.9, 1])
def test_a_job_gets_its_share_of_unbroken_load_and_is_never_ahead_of_it(share):
    machine = Machine(share)
    machine.run_job(60)
    busy, taken, _ = machine.run_job(400 if share < 0.1 else 20)
    assert taken[-1] / busy[-1] == pytest.approx(share, rel=0.05)
    assert largest_excess(busy, taken, share) <= 0.2
    assert machine.duty_cycle.is_starved == (share == 0) != machine.duty_cycle.may_start()

    busy, taken, _ = Machine(share).run_job(60)
    assert (taken <= share * busy + 1e-9).all()


def test_a_server_that_is_idle_gives_all_of_its_time_unless_learning_is_paused():
    machine = Machine(0, lambda now: False)
    assert machine.run_job(1)[2, -1] == pytest.approx(machine.now) and machine.duty_cycle.may_start()
    machine.duty_cycle.is_paused, machine.duty_cycle.share = True, 1
    assert machine.run_job(1)[2, -1] == 0 and not machine.duty_cycle.may_start()


@pytest.mark.parametrize("is_paused", [False, True])
def test_busy_time_without_a_running_job_is_not_saved_up(is_paused):
    machine = Machine(0.05)
    machine.duty_cycle.is_paused = is_paused
    for _ in range(7200):
        machine.now += 0.5
        machine.duty_cycle.may_start()
    machine.now += 3600
    machine.duty_cycle.is_paused = False
    busy, taken, _ = machine.run_job(20)
    assert taken[-1] > 0.9 and largest_excess(busy, taken, 0.05) <= 0.2


def test_late_polls_are_paid_back():
    rng, machine = random.Random(0), Machine(0.05)
    busy, taken, _ = machine.run_job(2000, lambda: 3.0 if rng.random() < 0.01 else rng.expovariate(100))
    assert np.diff(taken).max() > 3
    assert largest_excess(busy, taken, 0.05) <= 3.2 and 0.01 < taken[-1] / busy[-1] <= 0.05


def test_the_delay_in_giving_way_counts_against_the_share():
    """Its gaps are just long enough to start the job, and too short to give it a twentieth of the time."""
    machine = Machine(0.05, lambda now: now % 1.013 > 0.055)
    machine.run_job(60)
    busy, taken, ran = machine.run_job(300)
    assert ran[-1] > taken[-1] > 0.04 * busy[-1] and largest_excess(busy, taken, 0.05) <= 0.2


def test_long_requests_of_a_lightly_loaded_server_meet_no_slice():
    machine = Machine(0.05, lambda now: now % 30 > 10)
    _, taken, ran = machine.run_job(120)
    assert taken[-1] <= 4 * 0.005 and ran[-1] == pytest.approx(40, rel=0.01)


@pytest.mark.parametrize(
    ("history", "halvings"),
    [
        ("rejected", 0),
        ("running", 0),
        ("rejected running", 1),
        ("rejected failed cancelled running", 2),
        ("rejected " * 9 + "running", 3),
        ("rejected rejected promoted running", 0),
        ("rejected rejected running:manual", 0),
        ("rejected rejected running:drift", 0),
        ("rejected rejected rejected:drift running", 1),
        ("rejected rejected running queued:manual", 0),
        ("rejected:traffic:eagle running", 0),
        ("rejected promoted:traffic:eagle running", 1),
    ],
)
def test_the_default_share_shrinks_while_jobs_gain_nothing_and_an_operators_does_not(history, halvings):
    state = State()
    for outcome, *rest in (job.split(":") for job in history.split()):
        state.request_job(rest[0] if rest else "traffic", lineage=rest[1] if rest[1:] else "model").state = outcome
    assert choose_share(training_of(None), state) == 0.05 / 2**halvings
    assert [choose_share(training_of(None, busy_share=share), state) for share in (0, 0.05, 1)] == [0, 0.05, 1]
