"""What drafters with weights have in common: a shared set of them, and perhaps one for each of some domains."""

from collections.abc import Sequence

from outrider.batch import PassShape, Segment
from outrider.drafters.base import Drafter, DraftJob, Guesses
from outrider.executor import Executor
from outrider.lineage import SHARED
from outrider.sampling import Row


class TrainedDrafter(Drafter):
    def __init__(self, executor: Executor | None) -> None:
        """Without an executor it waits for its first version."""
        self._executors = {SHARED: executor} if executor else {}
        self._num_swaps = 0

    def is_available(self) -> bool:
        return bool(self._executors)

    def serves(self, job: DraftJob) -> bool:
        return self._domain(job) in self._executors or not self._executors  # the second is counted as unavailable

    def swap(self, executor: Executor | None, domain: str = SHARED) -> None:
        self._num_swaps += 1
        self._executors.pop(domain, None)
        if executor:
            self._executors[domain] = executor

    def executor_for(self, job: DraftJob) -> Executor:
        return self._executors[self._domain(job)]

    def name_weights(self, job: DraftJob) -> bytes:
        """Differs between any two sets of weights, so that neither finds the other's cached prefixes."""
        return f"{self._num_swaps}/{self._domain(job)}".encode()

    def execute(self, jobs: Sequence[DraftJob], segments: Sequence[Segment], guesses: Guesses) -> list[Sequence[Row]]:
        """One pass for each set of weights that the jobs use."""
        groups: dict[str, list[int]] = {}
        for index, job in enumerate(jobs):
            groups.setdefault(self._domain(job), []).append(index)
        logits: dict[int, Sequence[Row]] = {}
        for domain, indices in groups.items():
            own_jobs, own_segments = [jobs[index] for index in indices], [segments[index] for index in indices]
            guesses.passes.append(PassShape.of_segments(own_segments))
            logits |= zip(indices, self._run_pass(self._executors[domain], own_jobs, own_segments), strict=True)
        return [logits[index] for index in range(len(jobs))]

    def _run_pass(self, executor: Executor, jobs: list[DraftJob], segments: list[Segment]) -> list[Sequence[Row]]:
        return executor.execute(segments)

    def _domain(self, job: DraftJob) -> str:
        return job.domain if job.domain in self._executors else SHARED
