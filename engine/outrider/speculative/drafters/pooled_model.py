"""Drafts with a model that has sliding or DeltaNet layers, whose pages it takes as its passes need them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.core.batch import Ints
from outrider.core.block_manager import BlockTable
from outrider.core.pooled_blocks import PooledBlockManager
from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.autoregressive import DraftCache, Run
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.model_drafter import ModelDrafter
from outrider.step.kernels import StepKernels, as_ints


class _Chunk(NamedTuple):
    """A request's part of a step that has not come back yet."""

    max_tokens: int  # that the device may compute
    min_end: int  # the slots that it commits if it gets all its tokens, at least
    planned: list[int]  # the boundaries whose states it is to save


@dataclass(slots=True)
class _PooledCache(DraftCache):
    queued: deque[_Chunk] = field(default_factory=deque)


class PooledModelDrafter(ModelDrafter):
    """A request for which the pools have no room gets no trees, until they have."""

    def __init__(
        self, runner: SwappableRunner, kernels: StepKernels, blocks: PooledBlockManager, window: int, vocab_size: int
    ) -> None:
        super().__init__(runner, kernels, blocks, window, vocab_size)
        self._pages = blocks.pages

    def prepare(self, jobs: Sequence[DraftJob]) -> list[int]:
        for job in jobs:
            if (cache := self._caches.get(job.request_id)) and not cache.table.pages:
                self.release(job.request_id)
        return super().prepare(jobs)

    def _open_cache(self, job: DraftJob, table: BlockTable) -> DraftCache:
        if self._pages.has_room(table, [job.max_length - table.first_token]):
            self._blocks.reuse_prefix(table, job.tokens)
        return _PooledCache(table)

    def _reserve(self, job: DraftJob, cache: DraftCache, num_tokens: int) -> int:
        table, queued, uncomputed = cache.table, _queued(cache), cache.num_uncomputed(job)
        if not table.pages or not super()._reserve(job, cache, num_tokens):
            return 0
        # The host's count is a lower bound while a step is queued, so pages must cover the upper one.
        num_slots = job.max_length - table.first_token
        most_computed = table.num_computed + sum(chunk.max_tokens for chunk in queued)
        wanted = num_slots if num_tokens == uncomputed else min(num_slots, most_computed + num_tokens)
        if (num_attached := self._pages.attach(table, wanted)) < wanted:
            num_tokens = min(num_tokens, uncomputed - 1, num_attached - most_computed)
        if num_tokens <= 0:
            if not queued:  # nothing would free its pages, so it leaves them to the others
                self.release(job.request_id)
            return 0
        min_end = job.min_length - table.first_token - (uncomputed - num_tokens)
        max_tokens = self.window if num_tokens == uncomputed else num_tokens
        queued.append(_Chunk(max_tokens, min_end, self._pages.plan_states(table, min_end)))
        return num_tokens

    def _limit_tokens(self, caches: Sequence[DraftCache]) -> Ints:
        return as_ints([_queued(cache)[-1].max_tokens for cache in caches])

    def _note_progress(self, runs: list[Run], trims: bool, num_computed: Ints) -> None:
        counts = num_computed.tolist()
        current = [
            (cache, counts[job.row])
            for run in runs
            for job, cache in zip(run.jobs, run.caches, strict=True)
            if self._caches.get(job.request_id) is cache
        ]
        for cache, count in current:
            chunk = _queued(cache).popleft()
            if count > cache.table.num_computed:  # if not, the pass had no room for it, and replayed nothing
                self._pages.confirm_states(cache.table, chunk.planned, min(count, chunk.min_end))
        super()._note_progress(runs, trims, num_computed)
        for cache, _ in current:
            self._pages.slide(cache.table, cache.table.num_computed)


def _queued(cache: DraftCache) -> deque[_Chunk]:
    assert isinstance(cache, _PooledCache)
    return cache.queued
