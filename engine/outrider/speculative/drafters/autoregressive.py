"""Grows draft trees with a model that predicts one token at a time: one forward pass for each level of the trees."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider.core.batch import Array, BatchShape, Ints, pad_size
from outrider.core.block_manager import BlockManager, BlockTable
from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.base import DraftContext, DraftJob, DraftOutput
from outrider.speculative.drafters.growing_trees import MAX_ROOM, GrowingTrees, count_fixed_room, count_room
from outrider.speculative.drafters.trained import TrainedDrafter
from outrider.speculative.goodput.forecast import MAX_DEPTH
from outrider.speculative.goodput.plan import DraftPlan
from outrider.step.kernels import StepKernels, as_ints
from outrider.step.records import BlockTables, PackedBatch
from outrider.step.tables import TableWriter
from outrider.step.trees import Kind, OfferedTrees, Quota, TreeBatch

_MAX_PREFILL_TOKENS = 1024  # in a step, which bounds how long a request that arrives meanwhile has to wait
# While the step before runs, the host knows only roughly how many tokens it leaves for the draft to compute. A request
# whose tokens do not fit in this much more gets its tree a step later.
_SLACK_SHARE, _SLACK_TOKENS = 0.125, 24


@dataclass(slots=True)
class DraftCache:
    """One request's part of the draft's KV cache. Its table's `num_computed` is as of the last step that came back."""

    table: BlockTable
    num_queued: int = 0  # the tokens that it has at least, once the queued steps have run

    def num_uncomputed(self, job: DraftJob) -> int:
        table = self.table
        count = (
            job.min_length
            - table.first_token
            - (table.num_computed if table.num_computed > self.num_queued else self.num_queued)
        )
        return count if count > 1 else 1


class Run(NamedTuple):
    """One set of weights' drafting in a step."""

    runner: SwappableRunner
    growing: GrowingTrees
    jobs: list[DraftJob]
    caches: list[DraftCache]


@dataclass(frozen=True, slots=True)
class Extension:
    """For a draft replica, which may grow larger trees from earlier ones, and must answer in time."""

    has_time: Callable[[], bool] = lambda: True
    seeds: OfferedTrees | None = None  # a row for each job
    max_room: int = MAX_ROOM


_PLAIN = Extension()


class AutoregressiveDrafter(TrainedDrafter):
    """A subclass says where a request's keys and values are kept."""

    samples = uses_offered = True

    def __init__(
        self,
        runner: SwappableRunner | None,
        kernels: StepKernels,
        blocks: BlockManager,
        writer: TableWriter,
        window: int,
        vocab_size: int,
    ) -> None:
        super().__init__(runner)
        self.window = window  # the most tokens of context that it attends to
        self._kernels = kernels
        self._blocks = blocks
        self._writer = writer
        self._tables = writer.tables
        self._previous_tables: BlockTables | None = None
        self._vocab_size = vocab_size
        self._runs: list[Run] = []

    def submit(self, jobs: Sequence[DraftJob], context: DraftContext, extension: Extension = _PLAIN) -> None:
        assert context.plan is not None
        self._output, self._runs = DraftOutput(), []
        caches = self._caches_of(jobs)
        uncomputed = [cache.num_uncomputed(job) for cache, job in zip(caches, jobs, strict=True)]
        budget, limits = _MAX_PREFILL_TOKENS + len(jobs), {}
        for place in sorted(range(len(jobs)), key=uncomputed.__getitem__):
            if budget and (limit := self._reserve(jobs[place], caches[place], min(budget, uncomputed[place]))):
                limits[place] = limit
                budget -= limit
        for runner, places in self.group_by_weights(jobs, limits):
            own = as_ints(places)
            if seeds := extension.seeds and OfferedTrees(*(array[own] for array in extension.seeds)):
                # A node needs the whole context before it in the cache, and a position within the window.
                for row, place in enumerate(places):
                    num_slots = jobs[place].max_length - caches[place].table.first_token
                    if limits[place] < uncomputed[place] or num_slots + MAX_DEPTH > self.window:
                        seeds.kinds[row] = Kind.NONE
            run = self._start(
                runner,
                [jobs[place] for place in places],
                [caches[place] for place in places],
                context.plan.part(own),
                context.offered,
                Extension(extension.has_time, seeds, extension.max_room),
            )
            self._grow(run, [limits[place] for place in places], extension)

    @abstractmethod
    def _caches_of(self, jobs: Sequence[DraftJob]) -> list[DraftCache]:
        """The requests' caches, as `prepare` left them."""

    def _reserve(self, job: DraftJob, cache: DraftCache, num_tokens: int) -> int:
        """Makes room for the request's next tokens. Returns how many of them the pass can take."""
        return num_tokens if self._blocks.reserve(cache.table, job.max_length - cache.table.first_token) else 0

    def _limit_tokens(self, caches: Sequence[DraftCache]) -> Ints:
        """The most tokens that the device may give each request, whatever the host expects."""
        return np.full(len(caches), self.window)

    def _forward(self, runner: SwappableRunner, packed: PackedBatch, *, is_first: bool) -> tuple[Array, Array | None]:
        """Returns the logits, and the token of each of their columns if that is not its index."""
        return runner.submit(packed.batch), None

    def _start(
        self,
        runner: SwappableRunner,
        jobs: list[DraftJob],
        caches: list[DraftCache],
        plan: DraftPlan,
        offered: TreeBatch | None,
        extension: Extension,
    ) -> Run:
        wanted, rooms = count_room(plan, extension.max_room), []
        for job, cache in zip(jobs, caches, strict=True):
            num_slots = job.max_length - cache.table.first_token
            room = wanted if job.speculation.shape is None else count_fixed_room(job)
            room = self._blocks.reserve_room(cache.table, num_slots, room)
            rooms.append((room, cache.table.first_token, self.window - num_slots + 1))
        self._writer.write([(job.row, cache.table) for job, cache in zip(jobs, caches, strict=True)])
        self._blocks.flush()
        room_column, offsets, max_depths = as_ints(rooms).T.copy()
        growing = GrowingTrees(
            self._kernels,
            jobs,
            plan,
            offsets=offsets,
            limits=self._limit_tokens(caches),
            max_depths=max_depths,
            rooms=room_column,
            offered=offered,
            seeds=extension.seeds,
        )
        self._runs.append(Run(runner, growing, jobs, caches))
        return self._runs[-1]

    def _grow(self, run: Run, limits: list[int], extension: Extension) -> None:
        growing, sequences = run.growing, run.growing.sequences.host
        num_committed, uncertain, is_any_ready = sum(limits), 0, False
        for job, cache, limit in zip(run.jobs, run.caches, limits, strict=True):
            num_slots, before = job.min_length - cache.table.first_token, cache.num_uncomputed(job)
            cache.num_queued = num_slots - (before - limit)
            uncertain += job.max_length - cache.table.first_token - cache.table.num_computed - before
            if limit == before:
                self._output.indices.append(job.index)
                is_any_ready = True
        num_committed += min(max(0, uncertain), int(num_committed * _SLACK_SHARE) + _SLACK_TOKENS)

        quotas, context = growing.quotas(), sum(sequences.max_lengths.tolist()) // len(limits)
        if extension.seeds is not None and (quota := next(quotas, None)):
            growing.choose_frontier(quota)
        self._pass(run, num_committed, context)
        for quota in quotas if is_any_ready else ():
            if not (extension.has_time() or quota.num_fixed) or not growing.choose_frontier(self._fill(quota)):
                break
            self._pass(run, 0, context)
        self._output.batches.append(growing.trees)

    def _fill(self, quota: Quota) -> Quota:
        """The padding of a pass is free, so it may as well hold nodes."""
        if not quota.count:
            return quota
        size = pad_size(self._kernels.padded_sizes, quota.num_fixed + quota.count)
        return Quota(quota.num_fixed, size - quota.num_fixed, quota.prices)

    def _pass(self, run: Run, num_committed: int, context: int) -> None:
        growing = run.growing
        size = pad_size(self._kernels.padded_sizes, num_committed + growing.cached.num_new)
        packed = self._kernels.pack(
            self._tables,
            growing.sequences,
            growing.cached,
            BatchShape(size, context * min(size, len(run.jobs)), context * (num_committed + growing.cached.num_new)),
            max_committed=num_committed,
            vocab_size=self._vocab_size,
            previous_tables=self._previous_tables if num_committed else None,
        )
        self._output.passes.append(packed.batch.shape)
        growing.grow(packed, *self._forward(run.runner, packed, is_first=num_committed > 0))
