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
    from outrider.runner.model_runner import LocalModelRunner
    from outrider.speculative.heads.loading import open_head, open_head_replacement, runner_type

    assert setup.spec.design_head is not None
    weights = open_head(setup.spec.name, setup.folder, setup.target, setup.spec.design_head)
    head, is_sharded = weights.head, setup.target.shard.size > 1

    def build(context: BuildContext) -> BuiltDrafter:
        models, embedding = context.models, context.target_embedding()
        target, identity = models.runners[TARGET], f"{setup.spec.name} {head.draft_vocab_size} {context.quantization}"
        output_layer = None
        if head.shares_output_layer and not is_sharded and isinstance(target, LocalModelRunner):  # not in a replay
            output_layer, identity = target.output_layer, f"{identity} {models.weights[TARGET]}"
        num_blocks, quantization = models.size.num_blocks, context.quantization
        runner = runner_type(head)(
            weights, context.backend, num_blocks, target.aux_states, embedding, quantization, output_layer
        )
        cost = context.profiler.profile(runner, head.model, weights.num_active_parameters, identity, is_drafter=True)
        drafter = create_drafter(head, None if weights.is_random else runner, cost, context)
        open_replacement = partial(open_head_replacement, head=head, target=setup.target)
        return BuiltDrafter(drafter, cost, Swappable(drafter, runner, open_replacement))

    num_versions = 2 if weights.is_random else 3  # any base, the version that serves, and the one that loads
    # A head runs whole on the first rank, which has only a share of the target's embedding and output layer.
    num_copies = is_sharded * (1 + (head.shares_output_layer and not setup.target.shares_embedding))
    return DrafterPlan(
        build,
        num_parameters=weights.num_parameters,
        num_versions=num_versions,
        num_shared_parameters=weights.num_frozen_parameters + num_copies * head.model.vocab_size * head.target_width,
        kv_cache=head.kv_cache,
        hidden_state_width=0 if head.num_parallel else head.model.hidden_size,
        aux_layers=head.aux_layers,
        num_graphed=num_versions,
    )
