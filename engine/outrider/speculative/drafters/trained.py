"""What drafters with weights have in common: one set of weights for all traffic, and perhaps one for each domain."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from outrider.core.batch import BatchShape, SequenceInput
from outrider.names import SHARED
from outrider.runner.base import SwappableRunner
from outrider.sampling.sampler import Row
from outrider.speculative.drafters.base import Drafter, DraftJob


class TrainedDrafter(Drafter):
    def __init__(self, runner: SwappableRunner | None) -> None:
        """Without a runner it waits for its first version."""
        super().__init__()
        self.runners = {SHARED: runner} if runner else {}  # by domain
        self._num_swaps = 0

    def is_available(self) -> bool:
        return bool(self.runners)

    def serves(self, job: DraftJob) -> bool:
        return self._domain(job) in self.runners or not self.runners  # with no weights yet, it is `unavailable`

    def swap(self, runner: SwappableRunner | None, domain: str = SHARED) -> None:
        self._num_swaps += 1
        self.runners.pop(domain, None)
        if runner:
            self.runners[domain] = runner

    def runner_for(self, job: DraftJob) -> SwappableRunner:
        return self.runners[self._domain(job)]

    def name_weights(self, job: DraftJob) -> bytes:
        """Returns a cache key that differs between any two sets of weights, so that they share no cached prefixes."""
        return f"{self._num_swaps}/{self._domain(job)}".encode()

    def execute(self, jobs: Sequence[DraftJob], sequences: Sequence[SequenceInput]) -> list[Sequence[Row]]:
        """Runs one forward pass for each set of weights that the jobs use. Returns each sequence's logits."""
        groups: dict[str, list[int]] = {}
        for index, job in enumerate(jobs):
            groups.setdefault(self._domain(job), []).append(index)
        logits: dict[int, Sequence[Row]] = {}
        for domain, indices in groups.items():
            own_jobs, own_sequences = [jobs[index] for index in indices], [sequences[index] for index in indices]
            self._output.passes.append(BatchShape.of_sequences(own_sequences))
            logits |= zip(indices, self._run_pass(self.runners[domain], own_jobs, own_sequences), strict=True)
        return [logits[index] for index in range(len(jobs))]

    def _run_pass(
        self, runner: SwappableRunner, jobs: list[DraftJob], sequences: list[SequenceInput]
    ) -> list[Sequence[Row]]:
        return runner.execute(sequences)

    def _domain(self, job: DraftJob) -> str:
        return job.domain if job.domain in self.runners else SHARED


class Swappable(NamedTuple):
    """What it takes to give a drafter new weights."""

    drafter: TrainedDrafter
    runner: SwappableRunner  # every version shares its KV cache
    open_replacement: Callable[[Path], object]  # for `runner.with_weights`; it refuses a folder that does not fit
