"""Continuous batching: which requests compute how many tokens in the next pass. No tensors.

Each request has one counter of computed tokens that chases its known tokens, so a new prompt, a prompt in chunks, a
prefix hit, a preempted request and a decoding one are all the same case.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from outrider.cache.blocks import BlockManager
from outrider.request import Request

_MAX_SCORED_ROWS = 128  # a pass, since each is a whole row of logits


@dataclass(frozen=True, slots=True)
class Work:
    request: Request
    num_tokens: int
    emits: bool  # whether the pass reaches the request's last token
    num_scored: int = 0  # rows whose logits give the prompt's logprobs; they come last, or just before one that emits


class Scheduler:
    def __init__(
        self, blocks: BlockManager, max_batch_tokens: int, max_running: int, on_preempt: Callable[[Request], None]
    ) -> None:
        self._on_preempt = on_preempt
        self._blocks = blocks
        self._max_batch_tokens = max_batch_tokens
        self._max_running = max_running
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Request] = deque()
        self.num_preemptions = 0

    @property
    def num_queued_tokens(self) -> int:
        """Of prompts, and of preempted requests."""
        return sum(request.num_uncomputed - 1 for request in (*self.running, *self.waiting))

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        self._blocks.release(request.table)

    def schedule(self) -> list[Work]:
        """Only the youngest running request can be part-way through a prompt, so no decoding one waits for it."""
        work: list[Work] = []
        budget = self._max_batch_tokens
        while budget and (len(work) < len(self.running) or self._admit()):
            request = self.running[len(work)]
            if not self._make_room(request):
                break
            if (unscored := request.first_unscored) is not None:
                budget = min(budget, _MAX_SCORED_ROWS)
            num_tokens = min(request.num_uncomputed, budget)
            emits = num_tokens == request.num_uncomputed
            num_scored = 0 if unscored is None else max(0, request.table.num_computed + num_tokens - emits - unscored)
            work.append(Work(request, num_tokens, emits, num_scored))
            budget -= num_tokens
        return work

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        request = self.waiting[0]
        unscored = request.first_unscored  # the cache holds no logits
        self._blocks.reuse_prefix(request.table, request.tokens if unscored is None else request.tokens[: unscored + 1])
        # Leaving a block for each running request to grow into keeps a newcomer from being preempted at once.
        if not self._blocks.reserve(request.table, len(request.tokens), keep_free=len(self.running)):
            self._blocks.release(request.table)
            return False
        if not request.usage.completion_tokens:
            request.usage.cached_tokens = request.table.num_computed
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, request: Request) -> bool:
        """Preempts from the youngest up. The oldest request always fits, so some request always advances."""
        while not self._blocks.reserve(request.table, len(request.tokens)):
            youngest = self.running.pop()
            self._blocks.release(youngest.table)
            self.waiting.appendleft(youngest)
            self.num_preemptions += 1
            self._on_preempt(youngest)
            if youngest is request:
                return False
        return True
