"""Drafts with parallel heads: one pass gives the likely tokens at each depth, whatever comes before them."""

import heapq
from collections.abc import Sequence

from outrider.core.batch import SequenceInput
from outrider.runner.model_runner import ModelRunner
from outrider.sampling.sampler import Row
from outrider.speculation import MAX_TREE_NODES
from outrider.speculative.drafters.base import DraftJob, DraftOutput, Pacer
from outrider.speculative.drafters.trained import TrainedDrafter
from outrider.tree import ROOT, TokenTree

_MAX_PACED_NODES = 24


class MedusaDrafter(TrainedDrafter):
    def __init__(self, runner: ModelRunner | None) -> None:
        super().__init__(runner)
        self._guesses = DraftOutput()

    def serves(self, job: DraftJob) -> bool:
        return job.target_is_current and super().serves(job)

    def backlog(self, job: DraftJob) -> int:
        return 1

    def submit(self, jobs: Sequence[DraftJob], pacing: Pacer) -> None:
        self._guesses = DraftOutput()
        slots = [job.target_slot(len(job.tokens) - 2) for job in jobs]
        logits = self.execute(jobs, [SequenceInput([slot], 0, [0], 1) for slot in slots], self._guesses)
        self._guesses.trees = {job.request_id: _fill(job, rows) for job, rows in zip(jobs, logits, strict=True)}

    def collect(self) -> DraftOutput:
        return self._guesses

    def release(self, request_id: str) -> None:
        self._guesses.trees.pop(request_id, None)


def _fill(job: DraftJob, logits: Sequence[Row]) -> TokenTree:
    """The likeliest paths first, so that a cut keeps the best."""
    levels = []
    best_path: list[int] = []
    for row, width in zip(logits, job.shape, strict=False):
        tokens, confidences = job.sampler.guess(row, job.tokens, best_path, width)
        levels.append(list(zip(tokens, confidences, strict=True)))
        best_path.append(tokens[0])

    def offer_children(node: int, depth: int, worth: float) -> None:
        for token, confidence in levels[depth] if depth < len(levels) else ():
            heapq.heappush(candidates, (-worth * confidence, depth, node, token, confidence))

    tree, size = TokenTree(), _MAX_PACED_NODES if job.is_paced else MAX_TREE_NODES
    candidates: list[tuple[float, int, int, int, float]] = []
    offer_children(ROOT, 0, 1.0)
    while candidates and len(tree) < size:
        negated_worth, depth, parent, token, confidence = heapq.heappop(candidates)
        offer_children(tree.add(token, parent, confidence), depth + 1, -negated_worth)
    return tree
