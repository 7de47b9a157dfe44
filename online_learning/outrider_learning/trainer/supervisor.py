"""The trainer's loop: hold the lease, start what is due, and record how it ends."""

import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

from outrider.lineage import MODEL, main_drafter
from outrider_learning.buffer import ReplayBuffer
from outrider_learning.busy import BusySignal
from outrider_learning.config import Loss, Storage, Training
from outrider_learning.errors import LearningError, Unavailable
from outrider_learning.features import FeatureStore
from outrider_learning.problem import Problem
from outrider_learning.registry.registry import Registry
from outrider_learning.registry.state import Job, Lease, State
from outrider_learning.trainer import outcomes
from outrider_learning.trainer.agenda import Agenda
from outrider_learning.trainer.intake import Intake
from outrider_learning.trainer.planning import plan_training
from outrider_learning.trainer.process import WorkerProcess
from outrider_learning.trainer.share import Share
from outrider_learning.trainer.tasks import Orders, Train, Watch
from outrider_learning.trainer.triggers import Drift

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_TICK_S = 0.5
_LEASE_S, _HEARTBEAT_S = 10.0, 2.0
_TIDY_PERIOD_S = _RETRY_WATCH_S = 60
_FIRST_ROOM_DELAY_S, _LAST_ROOM_DELAY_S = 5.0, 600.0  # before a job that found a disk full is tried again
_CATCH_UP_TIMEOUT_S = 3


class Supervisor:
    """Any number may run. One holds the lease and trains; the others keep their buffers current, and wait."""

    def __init__(self, storage: Storage, training: Training, identity: Mapping[str, Any]) -> None:
        self._storage = storage
        self._training = training
        self._identity = identity
        self._registry = Registry(storage)
        self._buffer = ReplayBuffer(storage)
        self._share = Share(BusySignal(storage.busy_file).others_are_busy, training.min_share)
        self._drift = Drift()
        self._main = main_drafter(training.runtime.bases) or MODEL
        self._busy_domains: list[str] = []
        self._intake: Intake | None = None
        self._worker: WorkerProcess | None = None
        self._token: str | None = None
        self._erased: tuple[str, dict[str, float]] | None = None
        self._started = time.time()
        self._next_heartbeat = self._next_tidy = self._next_watch = self._next_job = self._room_delay_s = 0.0
        self._room_error: str | None = None
        self._watch_error: str | None = None
        self._problem, self._tidy_problem = Problem("training"), Problem("tidying up")

    @property
    def error(self) -> str | None:
        return self._problem.message or self._tidy_problem.message or self._room_error or self._watch_error

    def run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            with self._problem.catching():
                self.tick()
            stopping.wait(_TICK_S)
        self._drop_worker("the trainer stopped")
        if self._intake:
            self._intake.stop()

    def tick(self) -> None:
        state = self._registry.read()
        self._share.is_paused = state.paused
        task = self._worker and self._worker.task
        if isinstance(task, Train) and task.job_id not in (job.id for job in state.jobs if job.state == "running"):
            self._drop_worker("it was cancelled, or the registry has gone back to a dump from before it")
        if not state.holds_lease(self._token):
            self._drop_worker("the lease was lost")
            if not state.live_lease:
                state = self._take_lease()
        elif time.monotonic() > self._next_heartbeat:
            self._update(lambda state: None)
        self._apply_purges(state)
        self._intake = self._intake or Intake(self._storage, self._buffer, self._drift.observe)
        if not state.holds_lease(self._token):
            return
        if self._worker:
            self._follow(self._worker)
        else:
            self._start_what_is_due(state)
        if time.monotonic() > self._next_tidy:
            self._next_tidy = time.monotonic() + _TIDY_PERIOD_S
            with self._tidy_problem.catching():
                self._tidy()

    def _take_lease(self) -> State:
        self._registry.reconcile()
        self._token, self._next_heartbeat, self._next_tidy = uuid.uuid4().hex, 0.0, 0.0
        new_lease = partial(Lease, token=self._token, expires=time.time() + _LEASE_S)
        self._registry.update(lambda state: state.take_lease(new_lease(trainer=self._describe(state))))
        self._update(lambda state: None)
        return self._registry.read()

    def _update(self, change: Callable[[State], Result]) -> Result:
        """Every write of a trainer goes through this fence, and renews its lease."""
        try:
            contents = asdict(self._buffer.contents())
            self._busy_domains = list(contents["domains"])
        except Unavailable:  # the status must still get out, to say so
            contents = None

        def fenced(state: State) -> Result:
            state.require_lease(self._token)
            result = change(state)
            if self._worker:
                outcomes.note_progress(state, self._worker)
            assert state.lease is not None
            state.lease.expires = time.time() + _LEASE_S
            state.lease.trainer = self._describe(state) | {"buffer": contents}
            return result

        self._next_heartbeat = time.monotonic() + _HEARTBEAT_S
        return self._registry.update(fenced)

    def _apply_purges(self, state: State) -> None:
        """Before the first record is read, so that a replay cannot bring a tenant back."""
        if self._erased != (current := (self._buffer.name(), state.drafts.purges)):
            self._erase_purged()
            if self._erased and self._worker:  # it may hold the tenant's records, so it starts again without them
                self._worker.kill(None)
            self._erased = current

    def _erase_purged(self) -> None:
        for tenant, until in self._registry.store.read_purges().items():
            self._buffer.erase(tenant, until)

    def _follow(self, worker: WorkerProcess) -> None:
        if worker.is_over:
            self._update(lambda state: outcomes.conclude(state, worker))
            logger.info("a task has ended: %s", worker.progress.error or worker.progress.comparison)
            self._worker, self._next_tidy = None, 0.0
            if isinstance(worker.task, Watch):
                self._watch_error = worker.progress.error and f"the rollback check failed: {worker.progress.error}"
                self._next_watch = time.monotonic() + (_RETRY_WATCH_S if self._watch_error else 0)
            elif worker.progress.lacked_room:
                self._room_error = f"a job waits for disk space: {worker.progress.error}"
                self._room_delay_s = min(max(2 * self._room_delay_s, _FIRST_ROOM_DELAY_S), _LAST_ROOM_DELAY_S)
                self._next_job = time.monotonic() + self._room_delay_s

    def _start_what_is_due(self, state: State) -> None:
        if orphan := next((job for job in state.jobs if job.state == "running"), None):  # its claim's answer was lost
            self._update(lambda state: state.retry(state.job(orphan.id), "it could not be started"))
        if not state.queued_job:
            self._room_error, self._room_delay_s, self._next_job = None, 0.0, 0.0
        if state.paused:
            return
        agenda = Agenda(self._training, state, self._buffer, self._busy_domains)
        job = state.queued_job
        if job is None and (due := agenda.find_due(self._drift, self._started)):
            job = self._update(lambda state: state.request_job(due.trigger, lineage=due.lineage))
        # First, so that no job builds on a bad version.
        if time.monotonic() > self._next_watch and (watch := agenda.find_watch()):
            if self._share.may_start():
                self._spawn(watch, None)
        elif (
            job and time.monotonic() > self._next_job and (agenda.find_obstacle(job.lineage) or self._share.may_start())
        ):
            self._room_error = None
            self._start_job(job.id)

    def _start_job(self, job_id: str) -> None:
        def claim(state: State) -> tuple[State, Job, str]:
            job = state.job(job_id)
            obstacle = Agenda(self._training, state, self._buffer, self._busy_domains).find_obstacle(job.lineage)
            if job.state == "queued" and obstacle:
                job.end("rejected", obstacle)
            elif job.state == "queued":
                job.state, job.started, job.attempts = "running", time.time(), job.attempts + 1
                return state, job, state.drafts.reserve_name()
            return state, job, ""

        assert self._intake is not None
        self._intake.catch_up(_CATCH_UP_TIMEOUT_S)
        state, job, name = self._update(claim)
        if not name:
            return
        try:
            self._erase_purged()
            now = job.started or time.time()
            task = plan_training(job_id, name, state.drafts, self._buffer, now, job.lineage, state.jobs)
            self._spawn(task, job.loss)
        except Unavailable as error:
            reason = str(error)
            self._update(lambda state: state.retry(state.job(job_id), reason))
        except (LearningError, OSError) as error:
            reason = str(error)
            self._update(lambda state: state.job(job_id).end("failed", reason))
        if job.lineage == self._main:
            self._drift.reset()

    def _spawn(self, task: Train | Watch, loss: Loss | None) -> None:
        training = replace(self._training, loss=loss or self._training.loss)
        self._worker = WorkerProcess(Orders(self._storage, training, task), self._share.may_run)

    def _drop_worker(self, reason: str) -> None:
        if self._worker:
            self._worker.kill(reason)
            self._worker, self._next_tidy = None, 0.0

    def _tidy(self) -> None:
        self._buffer.expire()
        self._buffer.forget_features(FeatureStore(self._storage).first_arrival())
        self._erase_purged()  # one made through another model's server may not have reached this registry
        self._registry.reconcile()
        if self._worker is None:
            found = self._registry.store.list_versions()  # before the registry is read, so that none is newer than it
            state = self._registry.read()
            state.require_lease(self._token)
            for name in found:
                if not (version := state.drafts.find(name)) or not version.stored:
                    self._registry.store.delete(name)
            shutil.rmtree(self._storage.scratch, ignore_errors=True)

    def _describe(self, state: State) -> dict[str, Any]:
        active, worker = state.drafts.find(state.drafts.active(self._main)), self._worker
        activity = "idle"
        if state.paused:
            activity = "paused"
        elif (worker or state.queued_job) and self._share.is_starved:
            activity = "starved"
        elif worker:
            activity = "training" if isinstance(worker.task, Train) else "watching"
        return {
            "role": "trainer",
            **self._identity,
            "draft_version": state.drafts.active(self._main),
            "draft_checksum": active.checksum if active else None,
            "activity": activity,
            "worker_pid": worker.pid if worker else None,
            "worker_peak_bytes": worker.peak_memory_bytes if worker else None,
            "memory_limit_bytes": self._training.memory_bytes,
            "acceptance": {"recent": self._drift.fast, "usual": self._drift.slow},
            "intake": self._intake.status() if self._intake else None,
            "error": self.error,
        }
