"""The process that runs one task. It holds no lock and never touches the registry, so it can be stopped anywhere."""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from outrider.errors import StartupError, first_line
from outrider.kernels.select import choose_backend
from outrider.models.tensor_files import FLOAT_TYPES
from outrider.names import split_lineage
from outrider.runner.memory import GIB
from outrider.trace import Trace
from outrider_learning import gate
from outrider_learning.config import least_training_memory
from outrider_learning.errors import BadCheckpoint, LearningError, StoreAbsent
from outrider_learning.registry.checkpoints import WEIGHTS_FILE, CheckpointStore
from outrider_learning.registry.drafts import Comparison, Version
from outrider_learning.storage.folders import temporary_folder
from outrider_learning.tasks import Progress, RollbackCheck, TrainingTask, WorkerConfig
from outrider_learning.training.evaluate import score
from outrider_learning.training.recipes import open_recipe
from outrider_learning.training.routing import write_routing


class Worker:
    def __init__(self, worker_config: WorkerConfig, send: Callable[[Progress], None]) -> None:
        self._worker_config = worker_config
        self._send = send
        self._progress = Progress()
        self._store = CheckpointStore(worker_config.storage)
        self._runtime = worker_config.training.runtime

    def run(self) -> None:
        runtime, task = self._runtime, self._worker_config.task
        try:
            self._backend = choose_backend(runtime.engine_config, FLOAT_TYPES[runtime.target_dtype])
            self._recipe = open_recipe(split_lineage(task.lineage)[0], self._backend, self._worker_config)
            if self._backend.device.type == "cuda":
                share = self._worker_config.training.memory_bytes / torch.cuda.mem_get_info()[1]
                torch.cuda.set_per_process_memory_fraction(min(1.0, share))
            if isinstance(task, TrainingTask):
                self._train(task)
            else:
                self._check_rollback(task)
        except Exception as error:
            if not isinstance(error, LearningError | StartupError):
                with suppress(OSError):  # the log may be on the disk that has filled
                    traceback.print_exc()
            self._report(error=first_line(error), lacked_store=isinstance(error, StoreAbsent))
        self._report(is_done=True)

    def _train(self, task: TrainingTask) -> None:
        recipe, records = self._recipe, self._recipe.select(task.records)
        held_out = self._read(task.held_out)  # now, because new traffic may evict their shards during the training
        if not records or not held_out:
            raise LearningError("the hidden states of these requests are no longer stored; raise --features-gb")
        with self._opening(task.parent) as parent, temporary_folder(self._worker_config.storage.scratch) as temporary:
            folder = Path(temporary)
            self._check_memory(parent.num_parameters)
            student = recipe.create_student(parent)
            self._report(phase="training", tokens=recipe.count_tokens(parent, records))
            loss = recipe.train(student, records, lambda done: self._report(fraction=done))
            self._report(phase="scoring", fraction=0.0, final_loss=loss)
            student.save(folder)
            del student
            write_routing(folder, task)
            comparison = self._compare(recipe.open(folder), parent, held_out)
            if gate.wins(comparison):
                self._report(phase="storing", fraction=0.0)
                version = task.describe(folder / WEIGHTS_FILE, comparison, self._worker_config.storage.deployment_id)
                self._store.put(version, folder)
                self._report(stored=version)

    def _check_memory(self, num_parameters: int) -> None:
        needed, free = least_training_memory(num_parameters), self._backend.free_memory()
        if needed > free:
            raise LearningError(
                f"too little memory: training takes over {needed / GIB:.1f} GiB, and {free / GIB:.1f} is free"
            )

    def _check_rollback(self, task: RollbackCheck) -> None:
        with self._opening(task.version) as checkpoint, self._opening(task.parent) as parent:
            self._report(phase="scoring")
            if traces := self._read(task.records):
                self._compare(checkpoint, parent, traces)

    def _read(self, payloads: Sequence[bytes]) -> list[Trace]:
        return list(self._recipe.read(self._recipe.select(payloads)))

    def _compare(self, checkpoint: Any, parent: Any, traces: Sequence[Trace]) -> Comparison:
        recipe = self._recipe
        ours = score(recipe.run_draft(checkpoint, traces), lambda done: self._report(fraction=done / len(traces) / 2))
        theirs = score(
            recipe.run_draft(parent, traces), lambda done: self._report(fraction=0.5 + done / len(traces) / 2)
        )
        comparison = gate.compare(ours.accepted, theirs.accepted, ours.lengths)
        self._report(comparison=comparison)
        return comparison

    @contextmanager
    def _opening(self, version: Version | None) -> Iterator[Any]:
        if version is None:
            yield self._recipe.base
            return
        try:
            with self._store.fetch(version, self._worker_config.storage.scratch) as folder:
                yield self._recipe.open(folder)
        except BadCheckpoint:
            self._report(damaged=self._progress.damaged or version.version)
            raise

    def _report(self, **changes: Any) -> None:
        self._progress = self._progress.model_copy(update=changes)
        self._send(self._progress)


def _follow_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the supervisor's end closes, however it died
    os._exit(1)


def main() -> None:
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that no library can print into the channel
    worker_config: WorkerConfig = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_follow_supervisor, daemon=True).start()
    disable_progress_bar()
    Worker(worker_config, lambda progress: print(progress.model_dump_json(), file=channel, flush=True)).run()
    os._exit(0)  # tearing torch down takes a second


if __name__ == "__main__":
    main()
