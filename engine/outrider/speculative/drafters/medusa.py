"""Drafts with Medusa's parallel heads: one forward pass gives the likely tokens at each depth, independently."""

import heapq
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from outrider.core.batch import SequenceInput
from outrider.models.config import ModelConfig
from outrider.runner.base import SwappableRunner
from outrider.sampling.sampler import Row
from outrider.speculation_params import MAX_TREE_NODES
from outrider.speculative.drafters.base import DraftJob, DraftOutput, ExpansionPolicy
from outrider.speculative.drafters.head import plan_head
from outrider.speculative.drafters.spec import BuildContext, DrafterSpec
from outrider.speculative.drafters.trained import TrainedDrafter
from outrider.speculative.goodput.cost_model import CostModel
from outrider.tree import ROOT, TokenTree

if TYPE_CHECKING:
    from outrider.speculative.heads.config import HeadConfig

_NUM_HEADS = 4
_MAX_ADAPTIVE_NODES = 24


class MedusaDrafter(TrainedDrafter):
    def serves(self, job: DraftJob) -> bool:
        return job.target_is_current and super().serves(job)

    def num_uncomputed(self, job: DraftJob) -> int:
        return 1

    def submit(self, jobs: Sequence[DraftJob], pacing: ExpansionPolicy) -> None:
        self._output = DraftOutput()
        slots = [job.target_slot(len(job.tokens) - 2) for job in jobs]
        logits = self.execute(jobs, [SequenceInput([slot], 0, [0], 1) for slot in slots])
        self._output.trees = {job.request_id: _fill(job, rows) for job, rows in zip(jobs, logits, strict=True)}


def _fill(job: DraftJob, logits: Sequence[Row]) -> TokenTree:
    """Builds a tree from one row of logits for each depth. The likeliest paths come first, so a cut keeps the best."""
    levels = []
    best_path: list[int] = []
    for row, width in zip(logits, job.shape, strict=False):
        tokens, confidences = job.sampler.propose(row, job.tokens, best_path, width)
        levels.append(list(zip(tokens, confidences, strict=True)))
        best_path.append(tokens[0])

    def offer_children(node: int, depth: int, path_probability: float) -> None:
        for token, confidence in levels[depth] if depth < len(levels) else ():
            heapq.heappush(candidates, (-path_probability * confidence, depth, node, token, confidence))

    tree, size = TokenTree(), _MAX_ADAPTIVE_NODES if job.is_adaptive else MAX_TREE_NODES
    candidates: list[tuple[float, int, int, int, float]] = []
    offer_children(ROOT, 0, 1.0)
    while candidates and len(tree) < size:
        negated_probability, depth, parent, token, confidence = heapq.heappop(candidates)
        offer_children(tree.add(token, parent, confidence), depth + 1, -negated_probability)
    return tree


def _design(target: ModelConfig) -> "HeadConfig":
    from outrider.speculative.heads.config import design_head

    options = {"medusa_num_heads": _NUM_HEADS, "intermediate_size": target.hidden_size // 4}
    return design_head("medusa", target, [target.num_layers], architectures=["OutriderMedusa"], **options)


def _create(
    head: "HeadConfig", runner: SwappableRunner | None, cost: CostModel, context: BuildContext
) -> MedusaDrafter:
    cost.window, cost.parallel_levels = 1, head.num_parallel
    return MedusaDrafter(runner)


DRAFTERS = (
    DrafterSpec(
        name="medusa",
        order=40,
        plan=partial(plan_head, _create),
        matches=lambda config: "medusa_num_heads" in config,
        design_head=_design,
    ),
)
