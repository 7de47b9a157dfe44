"""A draft in another replica, on a simulated clock."""

import math

import pytest

from outrider.outputs import join_outputs
from outrider.speculative.remote.codec import encode
from outrider.speculative.remote.messages import MAX_UNANSWERED, PreDrafted
from tests.engine.rig import run_to_end
from tests.engine.speculative.simulator import DEADLINE, H100_8B, Simulation

HOP = 0.003  # a Ray call's, which is ten times the real link's on one machine


def split(processor="draft's", **options):
    simulation = Simulation(H100_8B, split=True, **options)
    return simulation, simulation.bind(HOP, processor)


def goodput(simulation):
    simulation.closed_loop(4, 8, first_seed=1000)
    seconds, outputs = simulation.closed_loop(4, 28)
    return sum(output.usage.completion_tokens for output in outputs) / seconds


def step(simulation):
    """Its seconds, and the tokens that it emitted."""
    started = simulation.now
    outputs = simulation.engine.step()
    return simulation.now - started, sum(len(output.token_ids) for output in outputs)


def test_drafting_during_the_targets_pass_hides_the_round_trip():
    """The host's time is left out, since only a colocated draft can hide that too."""
    colocated = goodput(Simulation(H100_8B, counts_host=False))
    assert goodput(split("target's", counts_host=False)[0]) < 0.85 * colocated
    assert goodput(split(counts_host=False)[0]) > 0.95 * colocated


@pytest.mark.parametrize("processor", ["draft's", "target's"])
def test_one_call_a_step_carries_each_token_once_and_the_text_is_that_of_plain_decoding(processor):
    (simulation, channel), plain = split(processor), Simulation(H100_8B)
    replies = []
    for each, speculations in ((simulation, ["auto", "auto", 3, {"tree": [2, 2]}]), (plain, ["off"] * 4)):
        ids = [each.add(seed, speculation) for seed, speculation in enumerate(speculations)]
        outputs = run_to_end(each.engine)
        replies.append([join_outputs(outputs[request_id]) for request_id in ids])
    assert [reply.token_ids for reply in replies[0]] == [reply.token_ids for reply in replies[1]]
    assert all(reply.speculation.accepted > reply.speculation.steps / 2 for reply in replies[0])
    works = [call.work for call in channel.calls if call.work]
    assert len(works) < simulation.engine.stats()["controller"]["steps"]
    assert any(len(work.ahead) for work in works) == (processor == "draft's")
    sent = [len(work.tokens) for work in works]
    assert sum(sent) < sum(reply.usage.prompt_tokens + reply.usage.completion_tokens for reply in replies[0])
    left = channel.service.stats()
    assert (left["requests"], left["free_blocks"]) == (0, left["total_blocks"])


def test_a_slow_draft_costs_one_deadline_and_is_used_again_once_it_is_fast():
    simulation, channel = split()
    simulation.add(0, {"drafter": "model"}, max_tokens=4000)
    assert sum(step(simulation)[1] for _ in range(10)) > 25
    channel.delay = 2 * DEADLINE
    slow = [step(simulation) for _ in range(300)]
    assert sum(seconds > DEADLINE / 4 for seconds, _ in slow) == 1
    assert max(seconds for seconds, _ in slow) < 1.2 * DEADLINE
    stats = simulation.engine.stats()
    assert (stats["drafters"]["model"]["available"], stats["drafters"]["model"]["missed_deadlines"]) == (False, 1)
    assert stats["controller"]["fallbacks"]["model"]["unavailable"] > 290
    channel.delay = 0
    for _ in range(200):
        step(simulation)
    assert sum(step(simulation)[1] for _ in range(10)) > 25


def test_without_a_draft_decoding_goes_on_and_a_new_one_rebuilds_the_state():
    simulation = Simulation(H100_8B, split=True)
    simulation.add(0, 4, max_tokens=1000)
    simulation.engine.step()  # a GPU's outputs come a step later
    for _ in range(2):
        assert [step(simulation)[1] for _ in range(5)] == [1] * 5
        assert simulation.engine.info.draft_version is None
        channel = simulation.bind(HOP)
        assert sum(step(simulation)[1] for _ in range(10)) > 20
        assert simulation.engine.info.draft_version == "base"
        channel.is_broken = True
        simulation.engine.step()
    assert step(simulation)[0] < DEADLINE / 4


def test_calls_are_small_and_never_pile_up_at_a_draft_that_has_stopped_answering():
    simulation, channel = split()
    for seed in range(8):
        simulation.add(seed, max_tokens=1000)
    for _ in range(20):
        step(simulation)
    assert max(len(encode(call)) for call in channel.calls[5:]) < 2000
    channel.calls, channel.delay = [], 1000
    for _ in range(100):
        step(simulation)
    assert len(channel.calls) <= MAX_UNANSWERED + 1


def test_pre_drafting_gives_way_to_another_target_within_two_passes():
    simulation, channel = split(counts_host=False)
    answer, delays = channel.service.answer, []

    def interrupted(target, call, arrived, _):
        other_call = math.inf if call.work and call.work.plan else arrived + 0.001
        for message in answer(target, call, arrived, lambda: simulation.now > other_call):  # noqa: B023
            if isinstance(message, PreDrafted):
                delays.append(simulation.now - other_call)
            other_call = simulation.now + 0.001
            yield message

    channel.service.answer = interrupted
    simulation.closed_loop(2, 2)
    assert 0 < max(delays) < 3 * H100_8B.draft.memory


def test_the_rejection_rule_is_refused():
    with pytest.raises(ValueError, match="in the target's replica"):
        split()[0].add(0, {"verifier": "rejection"})
