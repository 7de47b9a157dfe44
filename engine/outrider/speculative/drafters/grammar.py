"""Drafts the tokens that a request's grammar leaves no choice about."""

from collections.abc import Sequence

from outrider.speculative.drafters.base import Drafter, DraftJob, DraftOutput, Pacer
from outrider.tree import ROOT, TokenTree


class GrammarDrafter(Drafter):
    def __init__(self) -> None:
        self._guesses = DraftOutput()

    def serves(self, job: DraftJob) -> bool:
        return job.sampler.constraint is not None

    def submit(self, jobs: Sequence[DraftJob], pacing: Pacer) -> None:
        self._guesses = DraftOutput()
        for job in jobs:
            if job.sampler.constraint and (tokens := job.sampler.constraint.forced(job.tokens)[: len(job.shape)]):
                parents = list(range(ROOT, len(tokens) - 1))
                self._guesses.trees[job.request_id] = TokenTree(tokens, parents, [1.0] * len(tokens))

    def collect(self) -> DraftOutput:
        return self._guesses

    def release(self, request_id: str) -> None:
        self._guesses.trees.pop(request_id, None)
