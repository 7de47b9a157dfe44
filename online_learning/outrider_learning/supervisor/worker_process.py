"""Runs a task in a worker process that gives way to serving.

Unlike a thread, a process can be paused within milliseconds, even inside a library, and frees all memory on exit.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from outrider.errors import first_line
from outrider.runner.memory import GIB
from outrider_learning.tasks import Progress, WorkerConfig

logger = logging.getLogger(__name__)

_WORKER = "outrider_learning.training.worker"  # by name: importing it would import torch
_RUNNING_POLL_S, _STOPPED_POLL_S = 0.005, 0.025
_MEMORY_POLL_S = 0.2
# Otherwise glibc returns each step's activations to the system, and faulting them in again takes a fifth of the time.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


class WorkerProcess:
    def __init__(self, config: WorkerConfig, may_run: Callable[[float], bool]) -> None:
        """`may_run` is told for how many seconds the worker has run since the last call."""
        self.task = config.task
        self.progress = Progress()
        self.was_killed = False  # by a signal that the supervisor did not send
        self.peak_memory_bytes = 0
        self._memory_limit = config.training.memory_bytes
        self._may_run = may_run
        self.running_seconds = self._training_started = self._training_seconds = 0.0
        self._kill_reason: str | None = None
        # In its own process group, the system ends the worker if it is orphaned while paused.
        self._process = subprocess.Popen(
            [sys.executable, "-m", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _KEEP_FREED_MEMORY,
            process_group=0,
            umask=0o077,
        )
        _lower_priority(self._process.pid, idle_only=config.training.busy_share == 0)
        self._channel_thread = threading.Thread(
            target=self._communicate, args=[config], name="worker-channel", daemon=True
        )
        self._channel_thread.start()
        threading.Thread(target=self._throttle, name="worker-throttle", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_over(self) -> bool:
        return not self._channel_thread.is_alive()

    @property
    def tokens_per_s(self) -> float | None:
        if not (self._training_seconds and self.progress.tokens):
            return None
        done = self.progress.fraction if self.progress.phase == "training" else 1
        return self.progress.tokens * done / self._training_seconds

    def kill(self, reason: str) -> None:
        self._kill_reason = reason
        self._process.kill()

    def wait(self, timeout: float) -> None:
        self._channel_thread.join(timeout)

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """Kills the worker if a thread here fails, since it could otherwise stay paused for ever or slow serving."""
        try:
            yield
        except BrokenPipeError:  # the worker has exited, and its exit status says why
            pass
        except Exception as error:
            self.kill(f"the trainer lost control of its worker: {first_line(error)}")
            logger.exception("the trainer lost control of its worker")

    def _communicate(self, config: WorkerConfig) -> None:
        with suppress(BrokenPipeError), self._process as process, self._ending_on_error():
            assert process.stdin and process.stdout
            pickle.dump(config, process.stdin)
            process.stdin.flush()
            for line in process.stdout:
                if line.endswith(b"\n"):
                    self._note_progress(Progress.model_validate_json(line))
        status = self._process.wait()
        if not self.progress.is_done:
            # A job's verdict is final once it measures the gain, so only the gain is lost.
            key = "gain_error" if self.progress.phase == "measuring" else "error"
            self.was_killed = key == "error" and self._kill_reason is None and status < 0
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            self.progress = self.progress.model_copy(update={key: self._kill_reason or f"the worker {cause}"})

    def _note_progress(self, progress: Progress) -> None:
        if progress.phase == "training":
            if self.progress.phase != "training":
                self._training_started = self.running_seconds
            self._training_seconds = self.running_seconds - self._training_started
        self.progress = progress

    def _throttle(self) -> None:
        is_running, before, next_memory_check = True, time.monotonic(), 0.0
        with self._ending_on_error():
            while not self.is_over:
                now = time.monotonic()
                ran_s = (now - before) * is_running
                self.running_seconds += ran_s
                should_run = self._may_run(ran_s)
                if should_run != is_running:
                    self._process.send_signal(signal.SIGCONT if should_run else signal.SIGSTOP)
                is_running, before = should_run, now
                if is_running and now > next_memory_check:
                    next_memory_check = now + _MEMORY_POLL_S
                    self._check_memory()
                time.sleep(_RUNNING_POLL_S if is_running else _STOPPED_POLL_S)

    def _check_memory(self) -> None:
        with suppress(psutil.Error):
            self.peak_memory_bytes = max(self.peak_memory_bytes, psutil.Process(self.pid).memory_info().rss)
        if self.peak_memory_bytes > self._memory_limit:
            self.kill(f"training needs more than its {self._memory_limit / GIB:.3g} GiB; raise --train-memory-gb")


def _lower_priority(pid: int, *, idle_only: bool) -> None:
    with suppress(OSError):  # if memory runs out, the system should kill the worker and not the target
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
    with suppress(OSError, AttributeError):  # only Linux has these classes
        if idle_only:
            os.setpriority(os.PRIO_PROCESS, pid, 19)
        # In the idle class, a slice on busy cores would get no time, and leaving that class needs a privilege.
        # A batch thread has the normal weight, but does not preempt a serving thread when it wakes.
        os.sched_setscheduler(pid, os.SCHED_IDLE if idle_only else os.SCHED_BATCH, os.sched_param(0))
