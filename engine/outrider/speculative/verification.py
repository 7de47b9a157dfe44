"""The target's half of a step: queues one forward pass over every request's tree, and its acceptance rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider.core.batch import PADDING, BatchShape, Floats, Ints, pad_size
from outrider.core.block_manager import BLOCK_SIZE, BlockManager
from outrider.core.request import Request
from outrider.core.scheduler import ScheduledRequest
from outrider.runner.base import ModelRunner
from outrider.speculative.speculator import Speculator
from outrider.speculative.step_drafts import StepDrafts
from outrider.step.adapters import with_adapters
from outrider.step.kernels import Mark, StepKernels, as_ints
from outrider.step.records import NO_LOGPROBS, Accepted, Sequences
from outrider.step.tables import TableWriter
from outrider.step.trees import CachedTrees, TreeBatch
from outrider.trace import NUM_TOP


class _Moves(NamedTuple):
    sources: Ints
    destinations: Ints


class Selection(NamedTuple):
    """The nodes that a step verifies."""

    trees: TreeBatch
    cached: CachedTrees
    max_emitted: Ints  # for each request
    started: Mark


@dataclass(slots=True)
class QueuedStep:
    """A step on its way through the device. The arrays are on the host, and may be read once `ended` is reached."""

    scheduled: Sequence[ScheduledRequest]
    drafts: StepDrafts
    shape: BatchShape
    max_emitted: list[int]
    started: Mark  # after its drafting
    ended: Mark
    accepted: Accepted
    tree_ints: Ints
    tree_floats: Floats
    on_received: list[Callable[[], object]]
    is_ahead: bool = False  # whether it was queued before the step before had been received
    tokens: list[list[int] | None] | None = None  # once it is received: each request's, or None where it does not count


@dataclass
class TargetPass:
    runner: ModelRunner
    kernels: StepKernels
    blocks: BlockManager
    writer: TableWriter
    speculator: Speculator
    vocab_size: int
    has_adapters: bool

    def start(self, requests: Sequence[Request], scheduled: Sequence[ScheduledRequest]) -> None:
        """Gives the device the requests that have just started."""
        for request in requests:
            self.kernels.start_request(request.row, request.tokens, request.options)
            self.speculator.start(request)
        self.writer.write([(request.row, request.table) for request in requests])
        # Copies of one prompt share its full blocks. The last, partial block is copied, since each reply goes on in it.
        if copies := [
            (item.copied_block, table.blocks[table.num_computed // BLOCK_SIZE], table.num_computed % BLOCK_SIZE)
            for item in scheduled
            if item.copied_block is not None
            for table in [item.request.table]
        ]:
            sources, destinations, counts = as_ints(copies).T[:, :, None]
            slots = np.arange(BLOCK_SIZE)
            moves = (np.where(slots < counts, each * BLOCK_SIZE + slots, PADDING) for each in (sources, destinations))
            self.blocks.flush()
            self.runner.copy_slots(*self.kernels.upload(_Moves(*moves)).device)

    def budget(self, scheduled: Sequence[ScheduledRequest], drafts: StepDrafts) -> Selection:
        """Trees are cut to the KV cache's free blocks: nobody is preempted for draft tokens."""
        quota, rooms, max_depths = drafts.budget()
        for index, room in zip(rooms.nonzero()[0].tolist(), rooms[rooms > 0].tolist(), strict=True):
            request = scheduled[index].request
            rooms[index] = self.blocks.reserve_room(request.table, request.num_slots, room)
        started = self.kernels.mark()
        self.writer.write([(item.request.row, item.request.table) for item in scheduled])
        trees = drafts.join()
        cached = self.kernels.select_nodes(trees, rooms, max_depths, drafts.policy.rows, quota)
        return Selection(trees, cached, (np.minimum(rooms, trees.max_depth) + 1) * drafts.policy.emits, started)

    def verify(self, scheduled: Sequence[ScheduledRequest], drafts: StepDrafts, selection: Selection) -> QueuedStep:
        kernels, policy, (trees, cached, max_emitted, started) = self.kernels, drafts.policy, selection
        num_scored, max_lengths, num_top = as_ints(
            [(item.num_scored, item.request.num_slots, _count_top(item.request)) for item in scheduled]
        ).T.copy()
        indices, plain, num_committed = np.arange(len(scheduled)), policy.plain_shape, policy.plain_shape.num_tokens
        sequences = kernels.upload(
            Sequences(indices, policy.rows, indices * 0, policy.num_tokens, num_scored, max_lengths)
        )
        size = pad_size(kernels.padded_sizes, num_committed + cached.num_new)
        bound = BatchShape(size, plain.num_slots, plain.num_pairs + cached.num_new * plain.num_slots // len(scheduled))
        self.blocks.prepare_pass((item.request.table, item.num_tokens) for item in scheduled)
        tables = self.writer.tables
        packed = kernels.pack(tables, sequences, cached, bound, max_committed=num_committed, vocab_size=self.vocab_size)
        if self.has_adapters:
            packed.batch = with_adapters(packed.batch, [item.request.adapter for item in scheduled], kernels)
        logits = self.runner.submit(packed.batch)
        self.blocks.confirm_pass()
        accepted = kernels.verify(trees, cached, sequences, packed, logits, num_top)
        self.runner.copy_slots(*kernels.keep_accepted(tables, sequences, cached, accepted))
        on_received = self.speculator.keep_accepted(drafts, accepted)

        tree_ints, tree_floats, *arrays = kernels.download(trees.ints, trees.floats, *accepted.arrays())
        pending = max_emitted.tolist()
        for item, count in zip(scheduled, pending, strict=True):
            request = item.request
            request.table.num_computed += item.num_tokens
            request.num_in_flight += item.emits
            request.max_pending += count
        return QueuedStep(
            scheduled,
            drafts,
            packed.batch.shape,
            pending,
            started,
            kernels.mark(),
            accepted.with_arrays(arrays),
            tree_ints,
            tree_floats,
            on_received,
        )


def _count_top(request: Request) -> int:
    wanted = NO_LOGPROBS if request.params.logprobs is None else request.params.logprobs
    return max(wanted, NUM_TOP) if request.reply.tracer else wanted
