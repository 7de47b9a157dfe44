"""What drafters with weights have in common: a shared set of them, and perhaps one for each of some domains."""

from collections.abc import Sequence

from outrider.core.batch import BatchShape, SequenceInput
from outrider.names import SHARED
from outrider.runner.model_runner import ModelRunner
from outrider.sampling.sampler import Row
from outrider.speculative.drafters.base import Drafter, DraftJob, DraftOutput


class TrainedDrafter(Drafter):
    def __init__(self, runner: ModelRunner | None) -> None:
        """Without an executor it waits for its first version."""
        self._runners = {SHARED: runner} if runner else {}
        self._num_swaps = 0

    def is_available(self) -> bool:
        return bool(self._runners)

    def serves(self, job: DraftJob) -> bool:
        return self._domain(job) in self._runners or not self._runners  # the second is counted as unavailable

    def swap(self, runner: ModelRunner | None, domain: str = SHARED) -> None:
        self._num_swaps += 1
        self._runners.pop(domain, None)
        if runner:
            self._runners[domain] = runner

    def executor_for(self, job: DraftJob) -> ModelRunner:
        return self._runners[self._domain(job)]

    def name_weights(self, job: DraftJob) -> bytes:
        """Differs between any two sets of weights, so that neither finds the other's cached prefixes."""
        return f"{self._num_swaps}/{self._domain(job)}".encode()

    def execute(
        self, jobs: Sequence[DraftJob], sequences: Sequence[SequenceInput], guesses: DraftOutput
    ) -> list[Sequence[Row]]:
        """One pass for each set of weights that the jobs use."""
        groups: dict[str, list[int]] = {}
        for index, job in enumerate(jobs):
            groups.setdefault(self._domain(job), []).append(index)
        logits: dict[int, Sequence[Row]] = {}
        for domain, indices in groups.items():
            own_jobs, own_segments = [jobs[index] for index in indices], [sequences[index] for index in indices]
            guesses.passes.append(BatchShape.of_sequences(own_segments))
            logits |= zip(indices, self._run_pass(self._runners[domain], own_jobs, own_segments), strict=True)
        return [logits[index] for index in range(len(jobs))]

    def _run_pass(
        self, runner: ModelRunner, jobs: list[DraftJob], sequences: list[SequenceInput]
    ) -> list[Sequence[Row]]:
        return runner.execute(sequences)

    def _domain(self, job: DraftJob) -> str:
        return job.domain if job.domain in self._runners else SHARED
