"""From logits to a token. The draft and the target share this code, and so share the noise.

Everything here is a pure function of the request's options, its seed and the tokens so far.
"""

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
        return int(candidates[np.argmax(scaled + gumbel_noise(self.seed, len(tokens) + len(draft_tokens), candidates))])

    def propose(
        self, logits: Logits, tokens: Tokens, draft_tokens: Sequence[int], count: int
    ) -> tuple[list[int], list[float]]:
        """From a draft's logits, returns the tokens that the target's `draw` most likely gives, and confidences."""
        scores = self._adjust(logits, tokens, draft_tokens)
        if self.params.is_greedy:
            candidates = np.flatnonzero(scores > scores.max() - DRAFT_RANGE)
            ranks = scores[candidates].astype(np.float64)
        else:
            candidates, scaled = self._truncate(scores, DRAFT_RANGE)
            noise = gumbel_noise(self.seed, len(tokens) + len(draft_tokens), candidates)
            ranks = (scaled + noise) * self.params.temperature  # back on the scale of the draft's errors
        best = top_indices(ranks, count)
        return candidates[best].tolist(), _softmax(ranks)[best].tolist()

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
        """Returns a copy of the logits with the bias, the penalties, min_tokens and the grammar applied."""
        params, size = self.params, len(logits)
        scores = logits.copy()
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
        if len(tokens) + len(draft_tokens) - self.num_prompt_tokens < params.min_tokens:
            scores[[token for token in self.end_tokens if token < size]] = -np.inf
        if self.constraint and (allowed := self.constraint.allowed(tokens, draft_tokens)) is not None:
            scores[~allowed[:size]] = -np.inf
        if not np.isfinite(scores.max()):
            raise FloatingPointError(NOT_FINITE)
        return scores

    def _truncate(self, scores: Logits, max_range: float = np.inf) -> tuple[TokenIds, Probs]:
        """Applies temperature, top-k, top-p and min-p. Returns the tokens left, and their logits, which peak at 0."""
        params = self.params
        scaled = (scores.astype(np.float64) - scores.max()) / params.temperature
        floor = np.log(params.min_p) if params.min_p else -np.inf
        if 0 < params.top_k < len(scaled):
            kth = np.partition(scaled, -params.top_k)[-params.top_k]
            scaled[scaled < kth] = -np.inf
        if params.top_p < 1:
            floor = max(floor, _nucleus_floor(scaled, params.top_p))
        candidates = np.flatnonzero((scaled >= floor) & (scaled > -max_range))
        return candidates, scaled[candidates]


def gumbel_noise(seed: int, position: int, token_ids: TokenIds) -> Probs:
    """Returns a Gumbel draw for each token, from (seed, position, token id) alone. Seeded replies depend on it."""
    bits = _mix(noise_keys([seed], [position]) + token_ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))


def noise_keys(seeds: Sequence[int], positions: Sequence[int] | TokenIds) -> NDArray[np.uint64]:
    return _mix(_mix(np.array(seeds, np.uint64)) + np.array(positions, np.uint64))


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    logprobs: Logits = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def top_logprobs(logits: Logits, count: int) -> tuple[Logits, TokenIds]:
    """Returns every token's logprob, and the likeliest tokens, best first."""
    logprobs = log_softmax(logits)
    likely = np.flatnonzero(logprobs > _LIKELY)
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
    contenders = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return contenders[np.argsort(-values[contenders], kind="stable")[:count]]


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


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
