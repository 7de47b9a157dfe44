"""Drafts the tokens that a request's grammar leaves no choice about."""

from collections.abc import Sequence

from outrider.speculative.drafters.base import DraftContext, Drafter, DraftJob, DraftOutput
from outrider.speculative.drafters.spec import DrafterSpec, without_weights
from outrider.tree import ROOT, TokenTree


class GrammarDrafter(Drafter):
    def serves(self, job: DraftJob) -> bool:
        return job.sampler.constraint is not None

    def submit(self, jobs: Sequence[DraftJob], context: DraftContext) -> None:
        self._output = DraftOutput()
        for job in jobs:
            if job.sampler.constraint and (tokens := job.sampler.constraint.forced(job.tokens)[: len(job.shape)]):
                parents = list(range(ROOT, len(tokens) - 1))
                self._output.trees[job.request_id] = TokenTree(tokens, parents, [1.0] * len(tokens))


DRAFTERS = (DrafterSpec(name="grammar", order=10, plan=without_weights(GrammarDrafter), is_always_on=True),)
