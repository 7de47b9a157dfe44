"""Drafts with a small model that shares the target's tokenizer, and has a paged KV cache of its own."""

from functools import partial
from typing import TYPE_CHECKING

from outrider.core.pooled_blocks import PooledBlockManager
from outrider.errors import StartupError
from outrider.names import MODEL
from outrider.speculative.drafters.context_window import limit_window
from outrider.speculative.drafters.model_drafter import ModelDrafter
from outrider.speculative.drafters.pooled_model import PooledModelDrafter
from outrider.speculative.drafters.spec import BuildContext, BuiltDrafter, DrafterPlan, DrafterSpec, PlanContext
from outrider.speculative.drafters.trained import Swappable
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.profiler import Profiler
from outrider.step.kernels import StepKernels

if TYPE_CHECKING:
    from outrider.models.checkpoint import Checkpoint
    from outrider.runner.loader import LoadedModels
    from outrider.text.tokenizer import Tokenizer

DRAFT = "draft"  # its role among the loaded models
NUM_LEARNED_VERSIONS = 2  # beside the base: the one that serves, and the one that loads


def build_model_drafter(
    draft: "Checkpoint",
    models: "LoadedModels",
    profiler: Profiler,
    kernels: StepKernels,
) -> tuple[ModelDrafter, CostModel, Swappable]:
    from outrider.models.checkpoint import open_replacement

    runner, config = models.runners[DRAFT], draft.config
    cost = profiler.profile(runner, config, draft.num_parameters, f"{MODEL} {models.weights[DRAFT]}", is_drafter=True)
    window = limit_window(cost, min(config.max_positions, models.size.max_model_len))
    blocks = runner.create_block_manager()
    drafter = (
        PooledModelDrafter(runner, kernels, blocks, window, config.vocab_size)
        if isinstance(blocks, PooledBlockManager)
        else ModelDrafter(runner, kernels, blocks, window, config.vocab_size)
    )
    return drafter, cost, Swappable(drafter, runner, partial(open_replacement, config=config))


def _plan(setup: PlanContext) -> DrafterPlan:
    from outrider.models.checkpoint import Checkpoint

    assert setup.folder is not None
    draft = Checkpoint(setup.folder)
    _check_same_vocabulary(setup.tokenizer, draft)
    return plan_model(draft)


def plan_model(draft: "Checkpoint") -> DrafterPlan:
    def build(context: BuildContext) -> BuiltDrafter:
        return BuiltDrafter(*build_model_drafter(draft, context.models, context.profiler, context.kernels))

    return DrafterPlan(build, models={DRAFT: draft}, num_graphed=NUM_LEARNED_VERSIONS)


def _check_same_vocabulary(tokenizer: "Tokenizer", draft: "Checkpoint") -> None:
    """Compares tokens, not embedding sizes: models of one family often pad theirs differently."""
    from outrider.text.tokenizer import Tokenizer

    ours, theirs = tokenizer.vocabulary(), Tokenizer(draft.folder).vocabulary()
    if ours != theirs:
        token = min(token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token))
        in_target, in_draft = (repr(pieces[token]) if token in pieces else "missing" for pieces in (ours, theirs))
        raise StartupError(
            f"the draft {draft.name} has a different tokenizer: "
            f"id {token} is {in_target} in the target's and {in_draft} in the draft's"
        )


# Any folder that no head has claimed is a whole model.
DRAFTERS = (DrafterSpec(name=MODEL, order=70, plan=_plan, matches=lambda config: True),)
