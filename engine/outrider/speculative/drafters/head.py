"""What the drafters that read the target's hidden states share: how their weights are opened, loaded and profiled."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.spec import BuildContext, BuiltDrafter, DrafterPlan, PlanContext
from outrider.speculative.drafters.trained import Swappable, TrainedDrafter
from outrider.speculative.goodput.cost_model import CostModel

if TYPE_CHECKING:
    from outrider.speculative.heads.config import HeadConfig

# The runner is None for a head that has no weights until it is trained.
CreateDrafter: TypeAlias = Callable[["HeadConfig", SwappableRunner | None, CostModel, BuildContext], TrainedDrafter]


def plan_head(create_drafter: CreateDrafter, setup: PlanContext) -> DrafterPlan:
    from outrider.runner.loader import TARGET
    from outrider.speculative.heads.loading import open_head, open_head_replacement, runner_type

    assert setup.spec.design_head is not None
    weights = open_head(setup.folder, setup.target.config, setup.spec.design_head)
    head = weights.head

    def build(context: BuildContext) -> BuiltDrafter:
        models, embedding = context.models, context.target_embedding()
        aux_states = models.runners[TARGET].aux_states
        runner = runner_type(head)(
            weights, context.backend, models.size.num_blocks, aux_states, embedding, context.quantization
        )
        identity = f"{setup.spec.name} {head.draft_vocab_size} {context.quantization}"
        cost = context.profiler.profile(runner, head.model, weights.num_parameters, identity, is_drafter=True)
        drafter = create_drafter(head, runner if setup.folder else None, cost, context)
        open_replacement = partial(open_head_replacement, head=head, target=setup.target.config)
        return BuiltDrafter(drafter, cost, Swappable(drafter, runner, open_replacement))

    num_versions = 3 if setup.folder else 2  # any base, the version that serves, and the one that loads
    return DrafterPlan(
        build,
        num_parameters=weights.num_parameters,
        num_versions=num_versions,
        kv_cache=head.kv_cache,
        hidden_state_width=0 if head.num_parallel else head.model.hidden_size,
        aux_layers=head.aux_layers,
        num_graphed=num_versions,
    )
