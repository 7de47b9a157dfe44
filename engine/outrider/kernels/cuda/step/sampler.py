"""Launches the kernels that read logits: a draft's to grow its trees, and the target's to verify them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outrider.core.batch import Array, Ints
from outrider.core.block_manager import MAX_CACHED_NODES
from outrider.kernels.cuda.step import logprobs
from outrider.kernels.cuda.step.constants import LENGTH, NEEDS_HOST, SAMPLES, TRUNCATES
from outrider.kernels.cuda.step.growth import append_children
from outrider.kernels.cuda.step.on_host import Snapshot, direct_draft, direct_target
from outrider.kernels.cuda.step.rows import RequestRows
from outrider.kernels.cuda.step.sampling import rank_pieces
from outrider.kernels.cuda.step.transfers import CudaQueue
from outrider.kernels.cuda.step.truncation import find_floors
from outrider.kernels.cuda.step.verification import walk
from outrider.kernels.cuda.step.workspace import Workspace, cdiv, power_of_two
from outrider.step.records import NO_LOGPROBS, Accepted, PackedBatch, Sequences, Uploaded
from outrider.step.trees import CONFIDENCE_EDGES, CachedTrees, Growth, TreeBatch

_PIECE = 4096  # of a row of logits, for one program
_LANES = 8192  # of the search for a row's floor
_DEPTHS = 8  # of an accepted path, for one program


@dataclass(slots=True)
class DeviceBatch(PackedBatch):
    origins: Tensor  # as `batches.pack` describes them
    num_logits: int
    max_roots: int  # of one sequence: 0 or 1
    flags: int  # that any of its requests has
    snapshot: Snapshot | None  # if the host has a part in sampling it


class DeviceSampler:
    def __init__(self, queue: CudaQueue, memory: Workspace, rows: RequestRows) -> None:
        self._queue, self._memory, self._rows = queue, memory, rows
        self._piece, self._lanes = (min(size, power_of_two(rows.vocab_size)) for size in (_PIECE, _LANES))
        self._padded_pieces = power_of_two(cdiv(rows.vocab_size, self._piece))
        self._edges = torch.tensor(CONFIDENCE_EDGES, dtype=torch.float32, device=memory.device)
        self._padded_bins = power_of_two(len(CONFIDENCE_EDGES))

    def grow(
        self,
        trees: TreeBatch,
        cached: CachedTrees,
        sequences: Uploaded[Sequences],
        growth: Uploaded[Growth],
        packed: DeviceBatch,
        logits: Tensor,
        min_path_probability: float,
        offered: TreeBatch | None,
        vocabulary: Array | None,
        shares_logits: bool,
    ) -> None:
        widths, tables = growth.host.widths, growth.device
        (num_trees, num_depths), size = widths.shape, int(widths.max())
        if not size or not packed.num_logits:
            return
        directives, proposals = None, self._memory.borrow("proposals", packed.num_logits * size)
        if packed.snapshot:
            snapshot = self.take_snapshot(sequences.host, cached, packed.origins) if shares_logits else packed.snapshot
            on_host, indices = list(snapshot.read(self._queue, shares_logits)), sequences.host.indices
            own = logits[: packed.num_logits]
            said, given = direct_draft(
                self._queue, on_host, own, vocabulary, self._rows.vocab_size, widths, indices, trees
            )
            directives, proposals = self._queue.upload(said.rows, *said.masks), self._queue.upload(given)
        lists, num_pieces = self._rank_logits(
            cached, sequences, packed, logits, directives, tables.widths, num_depths, size, vocabulary, shares_logits
        )
        max_nodes, capacity = cached.nodes.shape[2], trees.ints.shape[2]
        others, (_, num_others, other_width) = offered or trees, offered.ints.shape if offered else (0, 0, 0)
        append_children[(num_trees,)](
            *(*self._rows.arguments, sequences.device.rows, packed.origins),
            *(cached.nodes, cached.starts, cached.ends, max_nodes, int(shares_logits)),
            *self._memory.optional(directives),
            *(lists, size, num_pieces, proposals, tables.kinds, tables.widths, num_depths),
            *(tables.probabilities, self._edges, growth.host.probabilities.shape[1], min_path_probability),
            *(trees.indices, trees.ints, trees.floats, trees.sizes, capacity),
            *(others.ints, others.floats, num_others * other_width, other_width),
            *(self._padded_pieces, self._padded_bins),
        )
        num_parents = min(cached.num_new, max_nodes) + (0 if shares_logits else packed.max_roots)
        trees.width = min(capacity, trees.width + num_parents * size)
        trees.max_depth += trees.max_depth < num_depths - 1

    def verify(
        self,
        trees: TreeBatch,
        cached: CachedTrees,
        sequences: Uploaded[Sequences],
        packed: DeviceBatch,
        logits: Tensor,
        num_top: Ints,
    ) -> Accepted:
        count, path_size = len(num_top), min(trees.max_depth + 1, MAX_CACHED_NODES)
        max_top, capacity = min(int(num_top.max()), self._rows.vocab_size), trees.ints.shape[2]
        accepted = self._memory.allocate_accepted(count, path_size, max_top, trees.width)
        directives = None
        if packed.snapshot:
            own, num_scored = logits[: packed.num_logits], sequences.host.num_scored
            said = direct_target(self._queue, packed.snapshot, own, num_scored, trees, accepted)
            directives = self._queue.upload(said.rows, *said.masks)
        lists, num_pieces = self._rank_logits(cached, sequences, packed, logits, directives, trees.ints, capacity)
        path = self._memory.borrow("path", count * path_size)
        walk[(count,)](
            *(*self._rows.arguments, self._rows.vocab_size, sequences.device.rows, packed.origins),
            *(cached.nodes, cached.ends, cached.nodes.shape[2], *self._memory.optional(directives), lists, num_pieces),
            *(trees.ints, capacity, trees.width, accepted.counts, accepted.tokens, path, path_size),
            *(accepted.is_broken, accepted.predictions, self._padded_pieces),
        )
        if max_top != NO_LOGPROBS:
            size, wanted, stride = max(1, max_top), self._queue.upload(num_top), logits.stride(0)
            lists = self._memory.borrow("lists", packed.num_logits * num_pieces * (size + 1))
            logprobs.list_likeliest[packed.num_logits, num_pieces](
                *(logits, stride, min(logits.shape[1], self._rows.vocab_size), packed.origins, count),
                *(path, path_size, wanted, lists, size, self._piece),
                num_warps=8,
            )
            logprobs.write_logprobs[count, cdiv(path_size, _DEPTHS)](
                *(logits, stride, path, path_size, wanted, lists, size, num_pieces, accepted.tokens),
                *(accepted.logprobs, accepted.top_ids, accepted.top_logprobs, max_top, _DEPTHS, self._padded_pieces),
            )
        return accepted

    def take_snapshot(self, sequences: Sequences, cached: CachedTrees, origins: Tensor) -> Snapshot:
        on_host = {}
        for tree in np.flatnonzero(self._rows.flags[sequences.rows] & NEEDS_HOST.value).tolist():
            row, most = int(sequences.rows[tree]), int(sequences.offsets[tree] + sequences.max_lengths[tree])
            state = self._rows.state[row]
            length, tokens = self._queue.download([state[LENGTH.value], state[self._rows.first_token :][:most]])
            on_host[tree] = self._rows.options[row], length, tokens
        pairs, nodes, starts, ends = self._queue.download([origins, cached.nodes, cached.starts, cached.ends])
        return Snapshot(self._queue.mark(), pairs, nodes, starts, ends, on_host)

    def _rank_logits(
        self,
        cached: CachedTrees,
        sequences: Uploaded[Sequences],
        packed: DeviceBatch,
        logits: Tensor,
        directives: Tensor | None,
        table: Array,
        table_width: int,
        num_children: int = 0,
        vocabulary: Tensor | None = None,
        shares_logits: bool = False,
    ) -> tuple[Tensor, int]:
        """Returns the lists of `rank_pieces`, and the number of pieces. Only a draft has `num_children`."""
        width, size, is_draft = min(logits.shape[1], self._rows.vocab_size), max(1, num_children), num_children > 0
        num_pieces = cdiv(width, self._piece)
        lists = self._memory.borrow("lists", packed.num_logits * num_pieces * (size + 1))
        shared = (
            *(logits, logits.stride(0), width, *self._memory.optional(vocabulary), *self._rows.arguments),
            *(sequences.device.rows, packed.origins, cached.nodes, cached.starts, cached.ends, *cached.nodes.shape[1:]),
            *(int(shares_logits), *self._memory.optional(directives), self._memory.borrow("floats", packed.num_logits)),
        )
        if packed.flags & (SAMPLES if is_draft else TRUNCATES).value:
            find_floors[(packed.num_logits,)](*shared, int(is_draft), self._lanes, num_warps=16)
        rank_pieces[packed.num_logits, num_pieces](
            *shared, table, table_width, lists, size, is_draft, self._piece, num_warps=8, maxnreg=128
        )
        return lists, num_pieces
