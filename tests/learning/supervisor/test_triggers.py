import time
from dataclasses import replace

import numpy as np

from outrider_learning.registry.state import State
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.supervisor.triggers import AcceptanceDrift, due_trigger
from tests.learning.rig import fill, random_record, training_of


def due(storage, state=None, drift=None, started=None, **options):
    return due_trigger(
        training_of(None, **options),
        state or State(),
        ReplayBuffer(storage),
        drift or AcceptanceDrift(),
        started or time.time(),
    )


def drift_through(*acceptances, drift=None):
    drift, rng, trace = drift or AcceptanceDrift(), np.random.default_rng(0), random_record(reply=60).trace
    for acceptance in acceptances:
        drift.observe(replace(trace, verdicts=np.where(rng.random(60) < acceptance, 1, 2).astype(np.uint8)))
    return drift


def test_traffic_starts_a_job_and_rejected_jobs_make_it_wait_longer(storage):
    fill(storage, [random_record(seed % 63) for seed in range(200)])
    assert due(storage, after_records=64) is None
    assert due(storage, after_records=63) == "traffic"
    state = State()
    state.request_job("traffic").end("rejected", "no gain")
    fill(storage, [random_record(seed) for seed in range(100, 200)])
    assert due(storage, state, after_records=64) is None
    assert due(storage, state, after_records=50) == "traffic"


def test_the_schedule_needs_new_traffic(storage):
    assert due(storage, every_seconds=60, started=time.time() - 61) is None
    fill(storage, [random_record(seed) for seed in range(60)])
    assert due(storage, every_seconds=60, started=time.time() - 30) is None
    assert due(storage, every_seconds=60, started=time.time() - 61) == "schedule"


def test_a_drop_in_acceptance_starts_one_job_and_noise_none(storage):
    fill(storage, [random_record(seed) for seed in range(60)])
    assert not any(due(storage, drift=drift_through(*[0.8] * count), on_drift=0.05) for count in range(1, 300, 7))
    drift = drift_through(*[0.85] * 200, *[0.7] * 25)
    assert due(storage, drift=drift, on_drift=0) is None
    assert due(storage, drift=drift, on_drift=0.05) == "drift"
    drift.reset()
    assert due(storage, drift=drift, on_drift=0.05) is None


def test_a_drop_during_a_long_job_still_counts_after_it_and_goes_before_traffic(storage):
    fill(storage, [random_record(seed) for seed in range(64)])
    for later, trigger in (0.85, "traffic"), (0.7, "drift"):
        (drift := drift_through(*[0.85] * 200)).reset()
        drift_through(*[later] * 1000, drift=drift)
        assert due(storage, drift=drift, on_drift=0.05, after_records=64) == trigger
        drift.reset()
        assert due(storage, drift=drift, on_drift=0.05, after_records=64) == "traffic"


def test_other_lineages_jobs_do_not_make_old_traffic_new(storage):
    fill(storage, [random_record(seed) for seed in range(64)])
    state = State()
    for lineage in ("model", *["eagle"] * 80):
        state.request_job("traffic", lineage=lineage).end("rejected", "no gain")

    assert due(storage, state, after_records=64) is None
    assert len(state.jobs) < 60 and state.count_outcomes()["rejected"] == 81
