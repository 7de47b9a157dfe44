"""From samples to figures: one set for each arm and load, and a speed-up for each pair of arms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from outrider_learning.speed_ratio import Ratio, Work, paired_ratio, speed
from outrider_services.tools.bench.plan import Load
from outrider_services.tools.bench.runner import FinishedRound, RequestSample
from outrider_services.tools.bench.stats import Percentiles, percentiles
from outrider_services.tools.bench.stream import Reply

Turn = Sequence[RequestSample]  # one arm's requests in one round


@dataclass(frozen=True)
class Figures:
    requests: int
    errors: int
    decode_tokens_per_s: float | None
    total_tokens_per_s: float | None
    first_token_s: Percentiles | None
    per_token_s: Percentiles | None
    mean_first_token_s: float | None
    mean_latency_s: float | None
    tokens_per_step: float | None
    cached_tokens: int | None
    # Requests that both this arm and the first answered, and how many of the replies agree.
    compared: int
    same_text: int
    same_logprobs: int | None


@dataclass(frozen=True)
class SpeedUp:
    """Above 1, the arm is the faster one, for times as for speeds."""

    decode: Ratio | None
    total: Ratio | None
    first_token: Ratio | None
    latency: Ratio | None


@dataclass(frozen=True)
class LoadResult:
    load: Load
    rounds: int
    figures: dict[str, Figures]
    # speed_ups[arm][baseline]
    speed_ups: dict[str, dict[str, SpeedUp]]


def summarise(rounds: Sequence[FinishedRound], arms: Sequence[str]) -> list[LoadResult]:
    """Returns one result for each load, and for a ramp one more that spans its stages."""
    loads = list(dict.fromkeys(load for finished in rounds for load in finished.plan.loads))
    results = []
    for load in loads:
        chosen = [finished.turns for finished in rounds if load in finished.plan.loads]
        turns = {arm: [[s for s in by_arm[arm] if s.request.load == load] for by_arm in chosen] for arm in arms}
        results.append(_result(load, turns))
    if len(loads) > 1 and loads[0].rate:
        whole_turns = {arm: [finished.turns[arm] for finished in rounds] for arm in arms}
        results.append(_result(Load(end=loads[-1].end), whole_turns))
    return results


def _result(load: Load, turns: dict[str, list[list[RequestSample]]]) -> LoadResult:
    first = next(iter(turns.values()))
    figures = {arm: _figures(load, turns[arm], first) for arm in turns}
    speed_ups = {
        arm: {baseline: _speed_up(load, turns[arm], turns[baseline]) for baseline in turns if baseline != arm}
        for arm in turns
    }
    return LoadResult(load, len(first), figures, speed_ups)


def _figures(load: Load, turns: Sequence[Turn], first_arm: Sequence[Turn]) -> Figures:
    samples = list(chain(*turns))
    replies = _replies(samples)
    pairs = [(a.reply, b.reply) for a, b in zip(samples, chain(*first_arm), strict=True) if a.reply and b.reply]
    steps = sum(reply.steps or 0 for reply in replies)
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    has_logprobs = any(ours.logprobs and theirs.logprobs for ours, theirs in pairs)
    return Figures(
        requests=len(samples),
        errors=len(samples) - len(replies),
        decode_tokens_per_s=speed([_decode(turn) for turn in turns]),
        total_tokens_per_s=speed([_total(turn, load) for turn in turns]) if replies else None,
        first_token_s=percentiles([reply.first_token_s for reply in replies]),
        per_token_s=percentiles([work.seconds / work.amount for work in _decoding(samples)]),
        mean_first_token_s=fmean(reply.first_token_s for reply in replies) if replies else None,
        mean_latency_s=fmean(reply.last_token_s for reply in replies) if replies else None,
        tokens_per_step=sum(reply.tokens for reply in replies if reply.steps) / steps if steps else None,
        cached_tokens=sum(cached) if cached else None,
        compared=len(pairs),
        same_text=sum(ours.text == theirs.text for ours, theirs in pairs),
        same_logprobs=sum(_same_logprobs(*pair) for pair in pairs) if has_logprobs else None,
    )


def _speed_up(load: Load, arm: Sequence[Turn], baseline: Sequence[Turn]) -> SpeedUp:
    # After an error the two arms have not done the same work, so that round is no pair.
    pairs = [pair for pair in zip(arm, baseline, strict=True) if all(sample.reply for sample in chain(*pair))]

    def ratio(measure: Callable[[Turn], Work]) -> Ratio | None:
        return paired_ratio([(measure(ours), measure(theirs)) for ours, theirs in pairs])

    return SpeedUp(
        decode=ratio(_decode),
        total=ratio(lambda turn: _total(turn, load)),
        first_token=ratio(lambda turn: Work(len(turn), sum(reply.first_token_s for reply in _replies(turn)))),
        latency=ratio(lambda turn: Work(len(turn), sum(reply.last_token_s for reply in _replies(turn)))),
    )


def _replies(turn: Turn) -> list[Reply]:
    return [sample.reply for sample in turn if sample.reply]


def _decoding(turn: Turn) -> list[Work]:
    # A reply that came in one piece says nothing about the time between its tokens.
    streamed = [reply for reply in _replies(turn) if reply.tokens > 1 and reply.chunks > 1]
    return [Work(reply.tokens - 1, reply.last_token_s - reply.first_token_s) for reply in streamed]


def _decode(turn: Turn) -> Work:
    decoding = _decoding(turn)
    return Work(sum(work.amount for work in decoding), sum(work.seconds for work in decoding))


def _total(turn: Turn, load: Load) -> Work:
    end = max([load.end, *(sample.finish_s for sample in turn)])
    return Work(sum(reply.tokens for reply in _replies(turn)), end - load.start)


def _same_logprobs(ours: Reply, theirs: Reply) -> bool:
    # repr() is exact, and unlike == it tells 0.0 from -0.0. Missing logprobs prove nothing about a text.
    return (
        ours.text == theirs.text
        and repr(ours.logprobs) == repr(theirs.logprobs)
        and bool(ours.logprobs or not ours.text)
    )
