"""From logits to a token. The draft and the target share this code, and so share the noise.

Everything here is a pure function of the request's options, its seed and the tokens so far.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from outrider.outputs import TokenLogprob
from outrider.params import SamplingParams
from outrider.sampling.grammar.constraint import Constraint
from outrider.tree import Probs

Logits: TypeAlias = NDArray[np.float32]  # [vocab_size], or [tokens, vocab_size]
TokenIds: TypeAlias = NDArray[np.intp]
Tokens: TypeAlias = Sequence[int] | TokenIds

NOT_FINITE = "the model's logits are not finite; its weights or its dtype may be at fault"
DRAFT_RANGE = 16.0  # a draft ignores tokens this many nats below its likeliest
_LIKELY = -12.0  # a logprob; usually enough tokens lie above it, and only those need ranking
# Gumbel noise is never below -3.7, and is under 7.7 for bits below these. That cannot make up a gap of _LIKELY.
_LUCKY_BITS = np.uint64(2**64 - 2**53)


@dataclass(frozen=True)
class Sampler:
    """`tokens` is always the request's committed tokens, and `draft_tokens` the path in a tree that follows them."""

    params: SamplingParams
    seed: int
    num_prompt_tokens: int
    end_tokens: frozenset[int]
    constraint: Constraint | None = None  # it stays in the target's process

    def draw(self, logits: Logits, tokens: Tokens, draft_tokens: Sequence[int]) -> int:
        """Returns an exact sample, by the Gumbel-max trick."""
        scores = self._adjust(logits, tokens, draft_tokens)
        if self.params.is_greedy:
            return int(scores.argmax())
        candidates, scaled = self._truncate(scores)
        bits = _noise_bits(self.seed, len(tokens) + len(draft_tokens), candidates)
        contenders = ((scaled > _LIKELY) | (bits >= _LUCKY_BITS)).nonzero()[0]
        return int(candidates[contenders[(scaled[contenders] + _to_gumbel(bits[contenders])).argmax()]])

    def propose(
        self, logits: Logits, tokens: Tokens, draft_tokens: Sequence[int], count: int
    ) -> tuple[list[int], list[float]]:
        """From a draft's logits, returns the tokens that the target's `draw` most likely gives, and confidences."""
        scores = self._adjust(logits, tokens, draft_tokens)
        ranks: Logits | Probs
        if self.params.is_greedy:
            candidates = (scores > scores.max() - DRAFT_RANGE).nonzero()[0]
            ranks = scores.take(candidates)
        else:
            candidates, scaled = self._truncate(scores, DRAFT_RANGE)
            noise = gumbel_noise(self.seed, len(tokens) + len(draft_tokens), candidates)
            ranks = (scaled + noise) * self.params.temperature  # back on the scale of the draft's errors
        best = top_indices(ranks, count)
        weights = np.exp(ranks - ranks.max())
        return candidates[best].tolist(), (weights[best] / weights.sum()).tolist()

    def probs(self, logits: Logits, tokens: Tokens, draft_tokens: Sequence[int]) -> Probs:
        """Returns the [vocab_size] distribution that `draw` follows, unless the request is greedy."""
        candidates, scaled = self._truncate(self._adjust(logits, tokens, draft_tokens))
        probs = np.zeros(len(logits))
        probs[candidates] = _softmax(scaled)
        return probs

    def generator(self, tokens: Tokens, *purpose: int) -> np.random.Generator:
        """Returns the random generator for one purpose in the step that follows `tokens`."""
        return np.random.default_rng([len(tokens), len(purpose), *purpose, self.seed])

    def _adjust(self, logits: Logits, tokens: Tokens, draft_tokens: Sequence[int]) -> Logits:
        """Returns the logits with the bias, the penalties, min_tokens and the grammar applied, in a copy if need be."""
        params, size = self.params, len(logits)
        is_too_short = len(tokens) + len(draft_tokens) - self.num_prompt_tokens < params.min_tokens
        has_penalty = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        scores = logits.copy() if params.logit_bias or has_penalty or is_too_short or self.constraint else logits
        for token, bias in params.logit_bias.items():
            if token < size:  # a draft's embedding may be shorter than the target's
                scores[token] += bias
        if params.repetition_penalty != 1:
            seen = _join(tokens, draft_tokens)
            seen = seen[seen < size]
            penalty = params.repetition_penalty
            scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        if params.presence_penalty or params.frequency_penalty:
            generated = _join(tokens[self.num_prompt_tokens :], draft_tokens)
            repeated, counts = np.unique(generated[generated < size], return_counts=True)
            scores[repeated] -= params.presence_penalty + params.frequency_penalty * counts
        if is_too_short:
            scores[[token for token in self.end_tokens if token < size]] = -np.inf
        if self.constraint and (allowed := self.constraint.allowed(tokens, draft_tokens)) is not None:
            scores[~allowed[:size]] = -np.inf
        if not math.isfinite(scores.max()):
            raise FloatingPointError(NOT_FINITE)
        return scores

    def _truncate(self, scores: Logits, max_range: float = np.inf) -> tuple[TokenIds, Probs]:
        """Applies temperature, top-k, top-p and min-p. Returns the tokens left, and their logits, which peak at 0."""
        params, peak, near = self.params, scores.max(), None
        if max_range < np.inf and params.top_p == 1:  # only top-p depends on the tokens out of range
            near = (scores >= float(peak) - (max_range + 1) * params.temperature).nonzero()[0]
            scores = scores.take(near)
        scaled = scores.astype(np.float64)
        scaled -= peak
        scaled /= params.temperature
        floor = np.log(params.min_p) if params.min_p else -np.inf
        if 0 < params.top_k < len(scaled):
            kth = np.partition(scaled, -params.top_k)[-params.top_k]
            scaled[scaled < kth] = -np.inf
        if params.top_p < 1:
            floor = max(floor, _nucleus_floor(scaled, params.top_p))
        kept = ((scaled >= floor) & (scaled > -max_range)).nonzero()[0]
        return kept if near is None else near.take(kept), scaled if len(kept) == len(scaled) else scaled.take(kept)


def gumbel_noise(seed: int, position: int, token_ids: TokenIds) -> Probs:
    """Returns a Gumbel draw for each token, from (seed, position, token id) alone. Seeded replies depend on it."""
    return _to_gumbel(_noise_bits(seed, position, token_ids))


def noise_keys(seeds: Sequence[int], positions: Sequence[int] | TokenIds) -> NDArray[np.uint64]:
    return _mix(_mix(np.array(seeds, np.uint64)) + np.array(positions, np.uint64))


def log_softmax(logits: Logits) -> Logits:
    logprobs: Logits = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs


def top_logprobs(logits: Logits, count: int) -> tuple[Logits, TokenIds]:
    """Returns every token's logprob, and the likeliest tokens, best first."""
    logprobs = log_softmax(logits)
    likely = (logprobs > _LIKELY).nonzero()[0]
    if 0 < count <= len(likely):
        return logprobs, likely[top_indices(logprobs[likely], count)]
    return logprobs, top_indices(logprobs, count)


def read_logprob(logits: Logits, token: int, num_top: int) -> TokenLogprob:
    logprobs, best = top_logprobs(logits, num_top)
    return TokenLogprob(token, float(logprobs[token]), list(zip(best.tolist(), logprobs[best].tolist(), strict=True)))


def top_indices(values: Logits | Probs, count: int) -> TokenIds:
    """Returns the indices of the largest values first; among equals, the lowest index first, as argmax has it."""
    if count <= 1:
        return np.array([values.argmax()])[:count]
    count = min(count, len(values))
    contenders: TokenIds = (values >= np.partition(values, -count)[-count]).nonzero()[0]
    return contenders[(-values[contenders]).argsort(kind="stable")[:count]]


def _join(tokens: Tokens, draft_tokens: Sequence[int]) -> TokenIds:
    return np.concatenate([np.asarray(tokens, np.intp), np.asarray(draft_tokens, np.intp)])


def _nucleus_floor(scaled: Probs, top_p: float) -> float:
    """Returns the lowest logit among the fewest tokens whose probabilities reach top_p."""
    weights = np.exp(scaled)
    total = weights.sum()
    # Lighter tokens cannot add up to the mass that is left out, so they need no sorting.
    heavy = np.sort(scaled[weights >= min(1.0, total * (1 - top_p) / len(weights))])[::-1]
    return float(heavy[min(int(np.searchsorted(np.exp(heavy).cumsum(), top_p * total)), len(heavy) - 1)])


def _softmax(scores: Probs) -> Probs:
    weights: Probs = np.exp(scores - scores.max())
    return weights / float(weights.sum())


def _noise_bits(seed: int, position: int, token_ids: TokenIds) -> NDArray[np.uint64]:
    bits = token_ids.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += noise_keys([seed], [position])
    return _mix(bits)


def _to_gumbel(bits: NDArray[np.uint64]) -> Probs:
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser, in place."""
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
