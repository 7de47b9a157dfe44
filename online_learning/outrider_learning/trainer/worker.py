"""The process that runs one task. It holds no lock and never touches the registry, so it can be stopped anywhere."""

import hashlib
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import time
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from outrider.cache.sizing import GIB
from outrider.errors import StartupError, first_line
from outrider.kernels.backend import choose_backend
from outrider.models.checkpoint import FLOAT_TYPES, Checkpoint
from outrider.models.config import read_config
from outrider.outputs import BASE_VERSION
from outrider.resources import available_cores
from outrider.swapping import open_successor
from outrider.trace import Trace
from outrider_learning.config import least_training_memory
from outrider_learning.errors import BadCheckpoint, LearningError
from outrider_learning.folders import temporary_folder
from outrider_learning.log.record import decode, shorten
from outrider_learning.registry.drafts import Comparison, Version
from outrider_learning.store import WEIGHTS_FILE, CheckpointStore
from outrider_learning.trainer import gate
from outrider_learning.trainer.distil import MAX_REQUEST_TOKENS, Student
from outrider_learning.trainer.scoring import score
from outrider_learning.trainer.tasks import Orders, Progress, Train, Watch


class Worker:
    def __init__(self, orders: Orders, send: Callable[[Progress], None]) -> None:
        self._orders = orders
        self._send = send
        self._progress = Progress()
        self._store = CheckpointStore(orders.storage)
        self._runtime = orders.training.runtime

    def run(self) -> None:
        runtime, task = self._runtime, self._orders.task
        try:
            self._config = read_config(runtime.base_draft)
            threads = runtime.threads or available_cores()
            self._backend = choose_backend(runtime.device, runtime.dtype, FLOAT_TYPES[runtime.target_dtype], threads)
            self._backend = self._backend.checked([self._config])
            if self._backend.device.type == "cuda":
                share = self._orders.training.memory_bytes / torch.cuda.mem_get_info()[1]
                torch.cuda.set_per_process_memory_fraction(min(1.0, share))
            if isinstance(task, Train):
                self._train(task)
            else:
                self._watch(task)
        except Exception as error:
            if not isinstance(error, LearningError | StartupError):
                traceback.print_exc()
            self._report(error=first_line(error))
        self._report(is_done=True)

    def _train(self, task: Train) -> None:
        training, scratch = self._orders.training, self._orders.storage.scratch
        traces = self._read(task.records)
        with self._opening(task.parent) as parent, temporary_folder(scratch) as temporary:
            folder = Path(temporary)
            self._check_memory(parent)
            student = Student(parent, self._backend.device)
            self._report(phase="training", tokens=sum(len(trace.tokens) - 1 for trace in traces))
            loss = student.train(
                traces, training.loss, training.learning_rate, lambda done: self._report(fraction=done)
            )
            self._report(phase="scoring", fraction=0.0, final_loss=loss)
            student.save(folder)
            del student
            comparison = self._compare(open_successor(folder, self._config), parent, task.held_out)
            if gate.wins(comparison):
                self._report(phase="storing", fraction=0.0)
                version = _describe(task, folder, comparison)
                self._store.put(version, folder)
                self._report(stored=version)

    def _check_memory(self, checkpoint: Checkpoint) -> None:
        needed, free = least_training_memory(checkpoint.num_parameters), self._backend.free_memory()
        if needed > free:
            raise LearningError(
                f"too little memory: training takes over {needed / GIB:.1f} GiB, and {free / GIB:.1f} is free"
            )

    def _watch(self, task: Watch) -> None:
        with self._opening(task.version) as checkpoint, self._opening(task.parent) as parent:
            self._report(phase="scoring")
            self._compare(checkpoint, parent, task.records)

    def _compare(self, checkpoint: Checkpoint, parent: Checkpoint, payloads: Sequence[bytes]) -> Comparison:
        traces, may_approximate = self._read(payloads), self._runtime.draft_precision == "auto"
        ours = score(checkpoint, self._backend, may_approximate, traces, lambda done: self._report(fraction=done / 2))
        theirs = score(
            parent, self._backend, may_approximate, traces, lambda done: self._report(fraction=0.5 + done / 2)
        )
        comparison = gate.compare(ours, theirs, [len(trace.verdicts) for trace in traces])
        self._report(comparison=comparison)
        return comparison

    def _read(self, payloads: Sequence[bytes]) -> list[Trace]:
        return [
            shorten(decode(payload).trace, min(MAX_REQUEST_TOKENS, self._config.max_positions)) for payload in payloads
        ]

    @contextmanager
    def _opening(self, version: Version | None) -> Iterator[Checkpoint]:
        if version is None:
            yield Checkpoint(self._runtime.base_draft)
            return
        try:
            with self._store.fetch(version, self._orders.storage.scratch) as folder:
                yield open_successor(folder, self._config)
        except BadCheckpoint:
            self._report(damaged=self._progress.damaged or version.version)
            raise

    def _report(self, **changes: Any) -> None:
        self._progress = self._progress.model_copy(update=changes)
        self._send(self._progress)


def _describe(task: Train, folder: Path, comparison: Comparison) -> Version:
    with (folder / WEIGHTS_FILE).open("rb") as weights:
        checksum = hashlib.file_digest(weights, "sha256").hexdigest()
    inherited = task.parent.tenants if task.parent else []
    return Version(
        version=task.name,
        parent=task.parent.version if task.parent else BASE_VERSION,
        created=time(),
        checksum=checksum,
        tenants=sorted({*inherited, *(decode(payload).tenant for payload in task.records)}),
        data_until=task.data_until,
        held_out=comparison,
    )


def _follow_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the supervisor's end closes, however it died
    os._exit(1)


def main() -> None:
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that no library can print into the channel
    orders: Orders = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_follow_supervisor, daemon=True).start()
    disable_progress_bar()
    Worker(orders, lambda progress: print(progress.model_dump_json(), file=channel, flush=True)).run()
    os._exit(0)  # tearing torch down takes a second


if __name__ == "__main__":
    main()
