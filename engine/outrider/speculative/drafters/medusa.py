"""Drafts with Medusa's parallel heads: one forward pass gives the likely tokens at each depth, independently."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from outrider.core.batch import BatchShape, pad_size
from outrider.models.config import ModelConfig
from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.base import DraftContext, DraftJob, DraftOutput
from outrider.speculative.drafters.growing_trees import GrowingTrees, count_fixed_room, count_room
from outrider.speculative.drafters.head import plan_head
from outrider.speculative.drafters.spec import BuildContext, DrafterSpec
from outrider.speculative.drafters.trained import TrainedDrafter
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.plan import DraftPlan
from outrider.step.kernels import StepKernels, as_ints
from outrider.step.records import BlockTables
from outrider.step.trees import Quota, TreeBatch

if TYPE_CHECKING:
    from outrider.speculative.heads.config import HeadConfig
    from outrider.speculative.heads.medusa import MedusaRunner

_NUM_HEADS = 4
_MAX_ROOM = 24  # the nodes of one adaptive tree that may get children


class MedusaDrafter(TrainedDrafter):
    uses_offered = True

    def __init__(
        self, runner: SwappableRunner | None, kernels: StepKernels, target_tables: BlockTables, num_heads: int
    ) -> None:
        super().__init__(runner)
        self._kernels = kernels
        self._tables = target_tables._replace(num_computed=None)
        self._num_heads = num_heads

    def serves(self, job: DraftJob) -> bool:
        return job.target_is_current and super().serves(job)

    def prepare(self, jobs: Sequence[DraftJob]) -> list[int]:
        return [1] * len(jobs)

    def submit(self, jobs: Sequence[DraftJob], context: DraftContext) -> None:
        assert context.plan is not None
        self._output = DraftOutput(indices=[job.index for job in jobs])
        for runner, places in self.group_by_weights(jobs, range(len(jobs))):
            own = [jobs[place] for place in places]
            self._draft(cast("MedusaRunner", runner), own, context.plan.part(as_ints(places)), context.offered)

    def _draft(self, runner: "MedusaRunner", jobs: list[DraftJob], plan: DraftPlan, offered: TreeBatch | None) -> None:
        """All nodes of a level get the same children, from that level's head. So a level costs no forward pass."""
        ones, room = np.ones(len(jobs), np.int64), count_room(plan, _MAX_ROOM)
        rooms = as_ints([room if job.is_adaptive else count_fixed_room(job) for job in jobs])
        options = {"offsets": ones * 0, "limits": ones, "max_depths": ones * self._num_heads, "rooms": rooms}
        growing = GrowingTrees(self._kernels, jobs, plan, **options, offered=offered, seeds=None)
        shape = BatchShape(pad_size(self._kernels.padded_sizes, len(jobs)), 0, 0)
        packed = self._kernels.pack(
            self._tables,
            growing.sequences,
            growing.cached,
            shape,
            max_committed=len(jobs),
            vocab_size=1,  # its input is the target's hidden state alone
            previous_tables=self._tables,
        )
        logits, width = runner.submit(packed.batch._replace(tokens=packed.previous_slots)), len(runner.vocabulary)
        growing.grow(packed, logits[:, :width], runner.vocabulary)
        for depth, quota in zip(range(1, self._num_heads), growing.quotas(), strict=False):
            if not growing.choose_frontier(Quota(quota.num_fixed, quota.count), depth):
                break
            growing.grow(packed, logits[:, depth * width : (depth + 1) * width], runner.vocabulary, shares_logits=True)
        self._output.batches.append(growing.trees)
        self._output.passes.append(shape)


def _design(target: ModelConfig) -> "HeadConfig":
    from outrider.speculative.heads.config import design_head

    options = {"medusa_num_heads": _NUM_HEADS, "intermediate_size": target.hidden_size // 4}
    return design_head("medusa", target, [target.num_layers], architectures=["OutriderMedusa"], **options)


def _create(
    head: "HeadConfig", runner: SwappableRunner | None, cost: CostModel, context: BuildContext
) -> MedusaDrafter:
    cost.window, cost.parallel_levels = 1, head.num_parallel
    return MedusaDrafter(runner, context.kernels, context.target_writer.tables, head.num_parallel)


DRAFTERS = (
    DrafterSpec(
        name="medusa",
        order=40,
        plan=partial(plan_head, _create),
        matches=lambda config: "medusa_num_heads" in config,
        design_head=_design,
    ),
)
