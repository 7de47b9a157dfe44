"""When the trainer measures the gain, and what a failed measurement costs."""

import time

import pytest

from outrider_learning.registry.state import State
from outrider_learning.supervisor import outcomes, worker_process
from outrider_learning.tasks import Progress, TrainingTask, WorkerConfig
from tests.learning.rig import COSTS, training_of, version_of


@pytest.mark.parametrize(("phase", "outcome"), [("measuring", "promoted"), ("storing", "queued")])
def test_a_worker_that_dies_while_it_measures_loses_only_the_gain(storage, tmp_path, monkeypatch, phase, outcome):
    last_report = Progress(phase=phase, stored=version_of("v1")).model_dump_json()
    (tmp_path / "dying.py").write_text(f"import os; print({last_report!r}, flush=True); os.kill(os.getpid(), 9)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(worker_process, "_WORKER", "dying")
    state = State()
    (job := state.request_job("manual")).state = "running"
    task = TrainingTask(job.id, "v1", None, [], [], time.time())
    worker = worker_process.WorkerProcess(WorkerConfig(storage, training_of(None), task, COSTS), lambda ran_s: True)
    worker.wait(60)
    outcomes.conclude(state, worker)
    assert job.state == outcome
    assert state.gain_error == ("the worker was killed by signal 9" if outcome == "promoted" else None)
