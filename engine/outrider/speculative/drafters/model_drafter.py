"""A drafter whose model has a paged KV cache of its own: a small model, or a head."""

from collections.abc import Callable, Sequence
from functools import partial

from outrider.core.batch import Ints
from outrider.core.block_manager import BlockManager, BlockTable
from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.autoregressive import AutoregressiveDrafter, DraftCache, Run
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.context_window import window_start
from outrider.step.kernels import StepKernels
from outrider.step.records import Accepted
from outrider.step.tables import TableWriter


class ModelDrafter(AutoregressiveDrafter):
    """After a swap, running requests keep the old weights' keys and values, which are close enough for drafting."""

    keeps_nodes = True  # whether an accepted node's keys and values stay in the cache

    def __init__(
        self, runner: SwappableRunner | None, kernels: StepKernels, blocks: BlockManager, window: int, vocab_size: int
    ) -> None:
        super().__init__(runner, kernels, blocks, TableWriter(kernels), window, vocab_size)
        self._caches: dict[str, DraftCache] = {}

    def prepare(self, jobs: Sequence[DraftJob]) -> list[int]:
        """Starts a new request on a cached prefix, and one that has outgrown its context window on the next."""
        counts = []
        for job in jobs:
            cache = self._caches.get(job.request_id)
            if cache is None or job.max_length - cache.table.first_token > self.window:
                self.release(job.request_id)
                table = BlockTable(job.scope + self.name_weights(job), is_forgotten=job.is_forgotten)
                table.first_token = self._window_start(job)
                cache = self._caches[job.request_id] = self._open_cache(job, table)
            counts.append(cache.num_uncomputed(job))
        return counts

    def keep_accepted(self, accepted: Accepted | None) -> Callable[[], None] | None:
        """A draft replica has no `accepted`. It computes those tokens again when it is told them."""
        runs, self._runs = self._runs, []
        for run in runs if accepted and self.keeps_nodes else ():
            assert accepted is not None
            growing = run.growing
            run.runner.copy_slots(
                *self._kernels.keep_accepted(self._tables, growing.sequences, growing.cached, accepted)
            )
        if not runs:
            return None
        # A target's next step is queued by the time that this one comes back, and may be using the spare blocks.
        trims = accepted is None or not self._kernels.is_asynchronous
        return partial(self._note_progress, runs, trims, *self._kernels.download(self._tables.num_computed))

    def num_computed(self, request_id: str) -> int:
        cache = self._caches.get(request_id)
        return cache.table.first_token + cache.table.num_computed if cache else 0

    def release(self, request_id: str) -> None:
        if cache := self._caches.pop(request_id, None):
            self._blocks.release(cache.table)
        super().release(request_id)

    def forget(self, owner: bytes) -> None:
        self._blocks.forget(owner)
        for cache in self._caches.values():
            cache.table.is_forgotten |= cache.table.scope.startswith(owner)

    def stats(self) -> dict[str, int]:
        return super().stats() | self._blocks.describe()

    def _open_cache(self, job: DraftJob, table: BlockTable) -> DraftCache:
        self._blocks.reuse_prefix(table, job.tokens)
        return DraftCache(table)

    def _caches_of(self, jobs: Sequence[DraftJob]) -> list[DraftCache]:
        return [self._caches[job.request_id] for job in jobs]

    def _window_start(self, job: DraftJob) -> int:
        return window_start(job.max_length, self.window)

    def _note_progress(self, runs: list[Run], trims: bool, num_computed: Ints) -> None:
        counts, rewound = num_computed.tolist(), {}
        for run in runs:
            for job, cache in zip(run.jobs, run.caches, strict=True):
                if self._caches.get(job.request_id) is not cache:
                    continue
                table, num_slots = cache.table, len(job.tokens) - cache.table.first_token
                table.num_computed = counts[job.row]
                self._blocks.cache_full_blocks(table, job.tokens, table.num_computed)
                if 0 < num_slots == table.num_computed:  # the last token must run again, for its logits
                    table.num_computed = cache.num_queued = rewound[job.row] = num_slots - 1
                if trims:
                    self._blocks.trim(table, num_slots)
        if rewound:
            self._writer.write_computed(rewound)
