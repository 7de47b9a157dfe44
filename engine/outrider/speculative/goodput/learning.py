"""What the controller learns from a step that has run. On a GPU, the next step has been planned by then."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from outrider.core.batch import BatchShape, Ints
from outrider.speculative.goodput.controller import Controller
from outrider.speculative.goodput.outcomes import StepNodes
from outrider.speculative.goodput.policy import StepPolicy
from outrider.speculative.goodput.probes import ORDINARY_UNCOMPUTED
from outrider.step.trees import FloatField

_COSTLY_NODES = 1.2  # a padded pass's time, over that of the pass without its nodes


@dataclass(frozen=True, slots=True)
class Drafting:
    num_requests: int
    passes: Sequence[BatchShape]
    seconds: float


@dataclass(frozen=True, slots=True)
class StepTimes:
    """Seconds on the device's own clock. So they count the host's time only where the device had to wait for it."""

    drafting: Mapping[str, Drafting]
    verifying: float
    control: float  # the rest, since the end of the step before
    shape: BatchShape  # of the target's forward pass
    is_ahead: bool  # whether it was queued before the step before had ended


def learn_step(controller: Controller, policy: StepPolicy, times: StepTimes, nodes: StepNodes, counts: Ints) -> None:
    """`counts` are how many tokens each request emitted."""
    stats, target, budget = controller.stats, controller.target, policy.budget
    stats.num_steps += 1
    refits = controller.is_due_to_refit(times.verifying) or policy.has_probe
    stats.seconds["verify"] += times.verifying
    stats.add_control(times.control)
    num_verified = nodes.num_verified
    stats.lengths.update(num_verified[policy.emits > 0].tolist())
    stats.plain_seconds += times.verifying * _plain_ratio(controller, policy, times.shape, counts, num_verified)

    paths = nodes.floats[FloatField.PATH_PROBABILITY]
    is_adaptive = nodes.is_verified & nodes.is_adaptive
    is_unique = is_adaptive & (nodes.floats[FloatField.MODELLED] == 0)
    gains = np.bincount(nodes.drafters, np.maximum(paths - budget.node_price, 0) * is_unique, len(controller.drafters))
    draft_seconds = predicted_draft_seconds = prefill_seconds = 0.0
    for name, drafting in times.drafting.items():
        stats.seconds[f"draft_{name}"] += drafting.seconds
        draft_seconds += drafting.seconds
        if (cost := controller.drafters[name]) is None:
            # A stall of the machine must not make it look slow.
            seconds = min(drafting.seconds, budget.plain_seconds)
            controller.records[name].observe(drafting.num_requests, seconds, gains[controller.numbers[name]])
        elif drafting.passes:
            predicted_draft_seconds += cost.per_call + sum(map(cost.predict, drafting.passes))
            first, ordinary = drafting.passes[0], ORDINARY_UNCOMPUTED // 2 * drafting.num_requests
            if first.num_tokens > 2 * ordinary:
                prefill_seconds += cost.predict(first) - cost.predict(BatchShape(ordinary, 0, 0))
            if refits:
                cost.observe(drafting.passes, drafting.seconds)

    if policy.num_adaptive:
        expected, num_nodes = float(paths @ is_adaptive), int(is_adaptive.sum())
        decoding = policy.baseline.decoding
        verified = decoding._replace(
            num_tokens=decoding.num_tokens + num_nodes, num_pairs=decoding.num_pairs + int(num_nodes * budget.context)
        )
        # A draft's prefill is left out, as the target's is.
        seconds = target.predict(verified) + predicted_draft_seconds - prefill_seconds + controller.host_seconds
        slow_down = seconds / budget.plain_seconds
        controller.learn_step(1 + expected / policy.baseline.tokens, slow_down, num_nodes, policy.num_adaptive)
        # A padded pass costs its forecast nodes whether or not they come. On a steep curve, no error may last.
        is_costly = bool(target.padded_sizes) and (
            target.predict(times.shape) > _COSTLY_NODES * target.predict(policy.baseline.whole)
        )
        if (refits or is_costly) and policy.num_trees.any():
            controller.forecast.observe(nodes, policy.num_trees, policy.max_depths)
        if not policy.fixed_shapes:
            predicted = np.count_nonzero(counts) + expected, target.predict(times.shape) + predicted_draft_seconds
            stats.compare(*predicted, int(counts.sum()), times.verifying + draft_seconds)
    controller.learn_host_time(min(times.control, budget.plain_seconds), times.is_ahead)
    controller.probes.save(policy.passed_over, times.verifying)
    if refits:
        target.observe([times.shape], times.verifying)


def _plain_ratio(controller: Controller, policy: StepPolicy, shape: BatchShape, counts: Ints, verified: Ints) -> float:
    """The predicted time of the plain steps that would emit as many tokens, over that of this forward pass."""
    if not np.count_nonzero(verified):
        return 1.0
    first, num_slots = policy.plain_shape, int(policy.lengths.dot(policy.emits))
    further = BatchShape(int(np.count_nonzero(policy.emits)), num_slots, num_slots)
    num_further, predict = max(0.0, float(counts.sum()) / further.num_tokens - 1), controller.target.predict
    return (predict(first) + num_further * predict(further)) / predict(shape)
