import pytest

from outrider_services.tools.bench.figures import summarise
from outrider_services.tools.bench.plan import Load, PlannedRequest, PlannedRound
from outrider_services.tools.bench.runner import FinishedRound, RequestSample
from outrider_services.tools.bench.stream import Reply
from outrider_services.tools.bench.workload import Row
from tests.services.tools.bench.mock_server import chunk

CLOSED = Load(clients=2)


def sample(first=1.0, last=2.0, tokens=11, *, load=CLOSED, arrival=0.0, failed=False, chunks=2, **fields):
    reply = None if failed else Reply(first, last, chunks, tokens, **fields)
    return RequestSample(
        PlannedRequest(0, load), Row(1, None, {}), arrival, arrival + last, reply, "failed" if failed else None
    )


def finished(loads=(CLOSED,), **turns):
    return FinishedRound(PlannedRound(loads, ()), turns)


def test_a_reply_is_timed_from_its_first_output_to_its_finish():
    reply = Reply()
    reply.add(chunk({"role": "assistant", "content": ""}), 0.1)
    reply.add(chunk({"content": "a"}), 1.0)
    reply.add(chunk({"content": "b c d"}), 2.0)
    reply.add(chunk(finish_reason="stop"), 3.0)
    reply.add({"choices": [], "usage": {"completion_tokens": 5}}, 9.0)
    assert (reply.first_token_s, reply.last_token_s, reply.tokens, reply.text) == (1.0, 3.0, 5, "ab c d")


def test_steps_come_from_llama_cpp_timings():
    reply = Reply()
    reply.add({"choices": [], "timings": {"predicted_n": 64, "draft_n": 60, "draft_n_accepted": 40}}, 0)
    assert reply.steps == 24


def test_figures_follow_their_definitions():
    turn = [sample(1, 2, 11, steps=4), sample(3, 12, 31, steps=10)]
    (result,) = summarise([finished(a=turn)], ["a"])
    figures = result.figures["a"]
    assert figures.decode_tokens_per_s == pytest.approx((10 + 30) / (1 + 9))
    assert figures.total_tokens_per_s == pytest.approx(42 / 12)
    assert figures.first_token_s.p50 == pytest.approx(2)
    assert figures.per_token_s.p50 == pytest.approx((0.1 + 0.3) / 2)
    assert (figures.mean_first_token_s, figures.mean_latency_s) == pytest.approx((2, 7))
    assert figures.tokens_per_step == pytest.approx(3)


def test_a_reply_in_one_piece_has_no_decode_speed():
    (result,) = summarise([finished(a=[sample(), sample(5, 5.001, 60, chunks=1)])], ["a"])
    assert result.figures["a"].decode_tokens_per_s == pytest.approx(10)


def test_speed_ups_are_above_one_for_the_faster_arm():
    (result,) = summarise([finished(slow=[sample(2, 10)], fast=[sample(1, 3)])], ["slow", "fast"])
    up = result.speed_ups["fast"]["slow"]
    values = [ratio.value for ratio in (up.decode, up.total, up.first_token, up.latency)]
    assert values == pytest.approx([4, 10 / 3, 2, 10 / 3])
    assert result.speed_ups["slow"]["fast"].decode.value == pytest.approx(1 / 4)


def test_a_round_with_an_error_is_counted_and_not_paired():
    clean = finished(a=[sample(), sample()], b=[sample(), sample()])
    broken = finished(a=[sample(), sample(1, 50)], b=[sample(), sample(failed=True)])
    (result,) = summarise([clean, broken], ["a", "b"])
    figures, ratio = result.figures["b"], result.speed_ups["b"]["a"].latency
    assert (figures.requests, figures.errors, figures.compared) == (4, 1, 3)
    assert (ratio.value, ratio.rounds) == (pytest.approx(1), 1)


@pytest.mark.parametrize(
    ("ours", "theirs", "same"),
    [([-0.5], [-0.5], 2), ([-0.5], [-0.5000000000000001], 1), ([0.0], [-0.0], 1), ([], [], 1)],
)
def test_logprobs_agree_only_bit_for_bit(ours, theirs, same):
    turns = [[sample(text="x", logprobs=[-1.0]), sample(text="y", logprobs=values)] for values in (ours, theirs)]
    (result,) = summarise([finished(a=turns[0], b=turns[1])], ["a", "b"])
    assert result.figures["b"].same_logprobs == same


def test_a_ramp_reports_each_stage_and_the_whole():
    stages = (Load(rate=1, end=10), Load(rate=2, start=10, end=20), Load(rate=1, start=20, end=30))
    turn = [sample(load=stages[0], arrival=1), sample(1, 7, load=stages[1], arrival=18)]
    results = summarise([finished(stages, a=turn)], ["a"])
    assert [result.figures["a"].total_tokens_per_s for result in results] == [11 / 10, 11 / 15, None, 22 / 30]
    assert results[-1].load.label == "whole ramp"
