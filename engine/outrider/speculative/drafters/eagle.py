"""Drafts with an EAGLE-3 head, whose input for a token includes the target's hidden states at the token before.

`eagle` reads three of the target's layers. `mtp` is the same head on the last hidden state alone.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from outrider.core.batch import SequenceInput
from outrider.core.block_manager import BlockManager
from outrider.models.config import ModelConfig
from outrider.models.head_layout import AUX_LAYERS_KEY, default_aux_layers, is_head
from outrider.runner.base import SwappableRunner
from outrider.sampling.sampler import Row
from outrider.speculative.drafters.autoregressive import DraftCache
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.context_window import limit_window, window_start
from outrider.speculative.drafters.draft_model import ModelDrafter
from outrider.speculative.drafters.head import plan_head
from outrider.speculative.drafters.spec import BuildContext, DrafterSpec
from outrider.speculative.goodput.cost_model import CostModel

if TYPE_CHECKING:
    from outrider.speculative.heads.config import HeadConfig
    from outrider.speculative.heads.eagle import EagleRunner

EAGLE, MTP = "eagle", "mtp"


class EagleDrafter(ModelDrafter):
    def serves(self, job: DraftJob) -> bool:
        return job.target_is_current and super().serves(job)

    def _window_start(self, job: DraftJob) -> int:
        return 1 + window_start(len(job.tokens) - 1, self.window)

    def _keep_accepted(self, job: DraftJob, cache: DraftCache) -> int:
        """Keeps none: accepted tokens are computed again, from the target's hidden states in place of the head's."""
        return 0

    def _run_pass(
        self, runner: SwappableRunner, jobs: list[DraftJob], sequences: list[SequenceInput]
    ) -> list[Sequence[Row]]:
        if not sequences[0].tree_parents:
            cast("EagleRunner", runner).fuse(
                [self._with_target_slots(job, sequence) for job, sequence in zip(jobs, sequences, strict=True)]
            )
        return runner.execute(sequences)

    def _with_target_slots(self, job: DraftJob, sequence: SequenceInput) -> SequenceInput:
        """Returns the input of `fuse`: each token is replaced by the target's cache slot of the token before it."""
        offset = self._caches[job.request_id].start - 1
        slots = [job.target_slot(offset + slot) for slot in range(sequence.first_slot, sequence.end_slot)]
        return SequenceInput(slots, sequence.first_slot, sequence.blocks, 0)


def _design(name: str, target: ModelConfig) -> "HeadConfig":
    from outrider.speculative.heads.config import design_head

    return design_head(name, target, default_aux_layers(target.num_layers) if name == EAGLE else [target.num_layers])


def _create(head: "HeadConfig", runner: SwappableRunner | None, cost: CostModel, context: BuildContext) -> EagleDrafter:
    size, vocab_size = context.models.size, head.model.vocab_size
    window = limit_window(cost, min(head.model.max_positions, size.max_model_len))
    return EagleDrafter(runner, BlockManager(size.num_blocks), window, vocab_size, vocab_size)


def _reads_one_layer(config: Mapping[str, Any]) -> bool:
    layers = config.get(AUX_LAYERS_KEY)
    return is_head(config) and isinstance(layers, list) and len(layers) == 1


_plan = partial(plan_head, _create)
DRAFTERS = (
    DrafterSpec(name=MTP, order=50, plan=_plan, matches=_reads_one_layer, design_head=partial(_design, MTP)),
    DrafterSpec(name=EAGLE, order=60, plan=_plan, matches=is_head, design_head=partial(_design, EAGLE)),
)
