"""What drafters with weights have in common: their base weights, a set for all traffic, and one for each domain."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from outrider.core.scope import owner_of
from outrider.names import SHARED
from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.base import Drafter, DraftJob

PromptCheck = Callable[[Sequence[int]], bool]  # whether the shared weights have learned prompts of this kind


class TrainedDrafter(Drafter):
    def __init__(self, runner: SwappableRunner | None) -> None:
        """Without a runner it waits for its first version."""
        super().__init__()
        self.base = runner  # it stays loaded beside the learned versions
        self.runners = {SHARED: runner} if runner else {}  # by domain
        self.prompt_checks: dict[bytes, PromptCheck] = {}  # by owner
        self._num_swaps = self._num_base_fallbacks = 0

    def is_available(self) -> bool:
        return bool(self.runners)

    def serves(self, job: DraftJob) -> bool:
        # With no weights yet, it is `unavailable`.
        return self._choose_runner(job) is not None or not self.runners

    def needs_tokens(self, jobs: Sequence[DraftJob]) -> bool:
        return False  # it reads them on the device

    def stats(self) -> dict[str, Any]:
        return {"base_fallbacks": self._num_base_fallbacks}

    def swap(self, runner: SwappableRunner | None, domain: str = SHARED) -> None:
        self._num_swaps += 1
        self.runners.pop(domain, None)
        if runner:
            self.runners[domain] = runner

    def name_weights(self, job: DraftJob) -> bytes:
        """Returns a cache key that differs between any two sets of weights, so that they share no cached prefixes."""
        runner = self._choose_runner(job)
        domain = next((domain for domain, own in self.runners.items() if own is runner), None)
        return f"{self._num_swaps}/{domain!r}".encode()

    def group_by_weights(
        self, jobs: Sequence[DraftJob], places: Iterable[int]
    ) -> list[tuple[SwappableRunner, list[int]]]:
        """Splits some of the jobs, by their places in the list. Each group needs forward passes of its own."""
        groups: dict[int, tuple[SwappableRunner, list[int]]] = {}
        for place in places:
            runner = self._choose_runner(jobs[place])
            assert runner is not None
            groups.setdefault(id(runner), (runner, []))[1].append(place)
        return list(groups.values())

    def _choose_runner(self, job: DraftJob) -> SwappableRunner | None:
        if job.wants_base:
            return self.base
        if job.domain and job.domain in self.runners:
            return self.runners[job.domain]
        return self.runners.get(SHARED) if self._is_familiar(job) else self.base

    def _is_familiar(self, job: DraftJob) -> bool:
        """It is decided once, so that a request's cached keys and values are of the weights that they are named for."""
        if self not in job.is_familiar:
            if self.base is None or not (check := self.prompt_checks.get(owner_of(job.scope))):
                return True
            job.is_familiar[self] = check(job.tokens[: job.sampler.num_prompt_tokens])
            self._num_base_fallbacks += not job.is_familiar[self]
        return job.is_familiar[self]


class Swappable(NamedTuple):
    """What it takes to give a drafter new weights."""

    drafter: TrainedDrafter
    runner: SwappableRunner  # every version shares its KV cache
    open_replacement: Callable[[Path], object]  # for `runner.with_weights`; it refuses a folder that does not fit
