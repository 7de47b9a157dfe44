"""Drafts by n-gram lookup: what followed the latest tokens in the context, the prediction or earlier replies."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.speculation_params import MAX_TREE_NODES
from outrider.speculative.drafters.base import DraftContext, DraftJob, DraftOutput, RemembersReplies
from outrider.speculative.drafters.ngram_index import (
    LONGEST_MATCH,
    MEMORY_TOKENS,
    Match,
    ReplyMemory,
    as_text,
    find_matches,
    remembered_span,
)
from outrider.speculative.drafters.spec import DrafterSpec, without_weights
from outrider.tree import ROOT, TokenTree

# By the length of the match so far. Only the order matters much: the controller learns what the values mean.
_CONFIDENCES = [length / (length + 2) for length in range(LONGEST_MATCH + MAX_TREE_NODES + 1)]


@dataclass(slots=True)
class _Texts:
    context: str
    prediction: str


class NgramDrafter(RemembersReplies):
    def __init__(self, memory_tokens: int = MEMORY_TOKENS) -> None:
        super().__init__()
        self._memory_tokens = memory_tokens
        self._memory = ReplyMemory(memory_tokens)
        self._texts: dict[str, _Texts] = {}

    def needs_tokens(self, jobs: Sequence[DraftJob]) -> bool:
        """An adaptive tree is drafted a step ahead, and longer to make up for that. A fixed one keeps its shape."""
        return any(job.speculation.shape for job in jobs)

    def submit(self, jobs: Sequence[DraftJob], context: DraftContext) -> None:
        self._output = DraftOutput({job.request_id: tree for job in jobs if (tree := self._propose(job))})

    def remember(self, job: DraftJob) -> None:
        self.add_reply(job.scope, job.tokens, job.sampler.num_prompt_tokens)

    def add_reply(self, scope: bytes, tokens: Sequence[int], num_prompt_tokens: int) -> None:
        """`tokens` holds the prompt, or at least its end, and then the reply."""
        span = remembered_span(num_prompt_tokens)
        self._memory.add(scope, as_text(tokens[span]), num_prompt_tokens - span.start)

    def forget_all(self) -> None:
        self._memory = ReplyMemory(self._memory_tokens)

    def forget(self, owner: bytes) -> None:
        self._memory.forget(owner)

    def release(self, request_id: str) -> None:
        self._texts.pop(request_id, None)
        super().release(request_id)

    def stats(self) -> dict[str, int]:
        return {"remembered_tokens": len(self._memory)}

    def _propose(self, job: DraftJob) -> TokenTree | None:
        texts = self._texts.get(job.request_id)
        if texts is None:
            prompt = as_text(job.tokens[: job.sampler.num_prompt_tokens])
            prediction = prompt[-LONGEST_MATCH:] + as_text(job.prediction) if job.prediction else ""
            texts = self._texts[job.request_id] = _Texts(prompt, prediction)
        texts.context += as_text(job.tokens[len(texts.context) :])
        latest = texts.context[-LONGEST_MATCH:]
        matches = find_matches(texts.context, latest) + self._memory.find_matches(job.scope, latest)
        if texts.prediction:
            matches = find_matches(texts.prediction, latest) + matches  # first, so that it wins a tie
        return _grow(job, matches, texts.context) if matches else None


def _grow(job: DraftJob, matches: list[Match], context: str) -> TokenTree:
    """Matches vote on the next token, weighted by length squared. Each winner continues as its longest match does."""
    votes: dict[str, int] = {}
    longest: dict[str, Match] = {}
    for match in matches:
        length, text, end = match
        token = text[end]
        votes[token] = votes.get(token, 0) + length * length
        if token not in longest or length > longest[token][0]:
            longest[token] = match
    total, max_depth, is_adaptive = sum(votes.values()), len(job.shape), job.speculation.shape is None
    num_pending = max(0, job.max_length - len(context))
    tokens: list[int] = []
    parents: list[int] = []
    confidences: list[float] = []
    for token in sorted(votes, key=votes.__getitem__, reverse=True)[: job.shape[0]] if len(votes) > 1 else votes:
        length, text, end = longest[token]
        depth = min(max_depth, 2 * length) + min(num_pending, 2 * length) if is_adaptive else max_depth
        continuation = text[end : end + depth]
        if len(continuation) < depth and text is context:
            continuation = (continuation * depth)[:depth]  # it reached the context's end, so the text is looping
        first, size = len(tokens), len(continuation)
        tokens += map(ord, continuation)
        parents += range(first - 1, first + size - 1)
        confidences += _CONFIDENCES[length : length + size]
        parents[first] = ROOT
        confidences[first] *= votes[token] / total
    return TokenTree(tokens, parents, confidences)


DRAFTERS = (DrafterSpec(name="lookup", order=20, plan=without_weights(NgramDrafter), is_always_on=True),)
