"""Drafts with an EAGLE-3 head, whose input for a token includes the target's hidden states at the token before.

`eagle` reads three of the target's layers. `mtp` reads the last hidden state alone. It is the target's own MTP layer
if its checkpoint has one, and otherwise the same network as `eagle`.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from outrider.core.batch import Array
from outrider.core.block_manager import BlockManager
from outrider.models.config import ModelConfig
from outrider.models.head_layout import AUX_LAYERS_KEY, default_aux_layers, is_head
from outrider.models.mtp_layout import MTP_FORMAT_KEY
from outrider.names import MTP
from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.context_window import limit_window, window_start
from outrider.speculative.drafters.head import plan_head
from outrider.speculative.drafters.model_drafter import ModelDrafter
from outrider.speculative.drafters.spec import BuildContext, DrafterSpec
from outrider.speculative.goodput.cost_model import CostModel
from outrider.step.kernels import StepKernels
from outrider.step.records import BlockTables, PackedBatch

if TYPE_CHECKING:
    from outrider.speculative.heads.config import HeadConfig
    from outrider.speculative.heads.eagle import EagleRunner

EAGLE = "eagle"


class EagleDrafter(ModelDrafter):
    keeps_nodes = False  # accepted tokens are computed again, from the target's hidden states in place of the head's

    def __init__(
        self,
        runner: SwappableRunner | None,
        kernels: StepKernels,
        num_blocks: int,
        window: int,
        vocab_size: int,
        target_tables: BlockTables,
    ) -> None:
        super().__init__(runner, kernels, BlockManager(num_blocks), window, vocab_size)
        self._previous_tables = target_tables

    def serves(self, job: DraftJob) -> bool:
        return job.target_is_current and super().serves(job)

    def _window_start(self, job: DraftJob) -> int:
        return 1 + window_start(job.max_length - 1, self.window)

    def _forward(self, runner: SwappableRunner, packed: PackedBatch, *, is_first: bool) -> tuple[Array, Array]:
        head = cast("EagleRunner", runner)
        set_states = head.fuse if is_first else head.inherit_states
        set_states(packed.batch, packed.previous_slots)
        return head.submit(packed.batch), head.vocabulary


def _design(name: str, target: ModelConfig) -> "HeadConfig":
    from outrider.speculative.heads.config import design_head

    return design_head(name, target, default_aux_layers(target.num_layers) if name == EAGLE else [target.num_layers])


def _create(head: "HeadConfig", runner: SwappableRunner | None, cost: CostModel, context: BuildContext) -> EagleDrafter:
    size, vocab_size = context.models.size, head.model.vocab_size
    window = limit_window(cost, min(head.model.max_positions, size.max_model_len))
    return EagleDrafter(runner, context.kernels, size.num_blocks, window, vocab_size, context.target_writer.tables)


def _reads_one_layer(config: Mapping[str, Any]) -> bool:
    layers = config.get(AUX_LAYERS_KEY)
    return MTP_FORMAT_KEY in config or (is_head(config) and isinstance(layers, list) and len(layers) == 1)


_plan = partial(plan_head, _create)
DRAFTERS = (
    DrafterSpec(name=MTP, order=50, plan=_plan, matches=_reads_one_layer, design_head=partial(_design, MTP)),
    DrafterSpec(name=EAGLE, order=60, plan=_plan, matches=is_head, design_head=partial(_design, EAGLE)),
)
