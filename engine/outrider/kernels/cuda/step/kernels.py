"""Launches the step's kernels. Each launch, allocation and view costs the host microseconds, so there are few."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import Array, BatchShape, ForwardBatch, Ints, SequenceField
from outrider.core.block_manager import count_blocks
from outrider.kernels.cuda.step import batches, logprobs, ranking, requests
from outrider.kernels.cuda.step.constants import LENGTH, MARKS, NEEDS_HOST, SAMPLES, TILE, TRUNCATES
from outrider.kernels.cuda.step.growth import append_children
from outrider.kernels.cuda.step.on_host import Snapshot, direct_draft, direct_target
from outrider.kernels.cuda.step.sampling import rank_pieces
from outrider.kernels.cuda.step.transfers import CudaQueue, InterpreterQueue
from outrider.kernels.cuda.step.trees import join, reroot
from outrider.kernels.cuda.step.truncation import find_floors
from outrider.kernels.cuda.step.verification import walk
from outrider.kernels.host.trees import join_draft_probs
from outrider.step.kernels import Mark, StepKernels
from outrider.step.records import (
    NO_LOGPROBS,
    Accepted,
    BlockTables,
    PackedBatch,
    Record,
    SamplingOptions,
    Sequences,
    Uploaded,
)
from outrider.step.trees import (
    CONFIDENCE_EDGES,
    CachedTrees,
    FloatField,
    Growth,
    IntField,
    OfferedTrees,
    Quota,
    TreeBatch,
)
from outrider.tree import MAX_CACHED_NODES

_PIECE = 4096  # of a row of logits, for one program
_LANES = 8192  # of the search for a row's floor
_TILE: int = TILE.value
_DEPTHS = 8  # of an accepted path, for one program
_NUM_INTS, _NUM_FLOATS, _SEQUENCE_SIZE = len(IntField), len(FloatField), len(SequenceField)


@dataclass(slots=True)
class DeviceBatch(PackedBatch):
    origins: Tensor  # as `batches.pack` describes them
    num_logits: int
    max_roots: int  # of one sequence: 0 or 1
    flags: int  # that any of its requests has
    snapshot: Snapshot | None  # if the host has a part in sampling it


def _cdiv(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_two(count: int) -> int:
    return max(2, 1 << (count - 1).bit_length())


class TritonStepKernels(StepKernels):
    is_asynchronous = True

    def __init__(self, device: torch.device, num_rows: int, max_length: int, vocab_size: int) -> None:
        """`vocab_size` is the target's."""
        self.num_rows = num_rows
        self.queue = CudaQueue(device) if device.type == "cuda" else InterpreterQueue(device)
        self._device, self._max_length, self._vocab_size = device, max_length, vocab_size
        self._first_token: int = MARKS.value + vocab_size
        self._stride = _cdiv(self._first_token + max_length + 1, 32) * 32
        self._state = torch.zeros((num_rows, self._stride), dtype=torch.int32, device=device)
        self._options: dict[int, SamplingOptions] = {}
        self._flags = np.zeros(num_rows, np.int64)

        self._padded_rows = _power_of_two(num_rows)
        self._piece, self._lanes = min(_PIECE, _power_of_two(vocab_size)), min(_LANES, _power_of_two(vocab_size))
        self._padded_pieces = _power_of_two(_cdiv(vocab_size, self._piece))
        self._edges = torch.tensor(CONFIDENCE_EDGES, dtype=torch.float32, device=device)
        self._padded_bins = _power_of_two(len(CONFIDENCE_EDGES))
        self._indices = torch.arange(num_rows, device=device)  # it also stands in for an array that is not read
        self._no_nodes: dict[int, CachedTrees] = {}
        self._scratch: dict[str, tuple[int, Tensor]] = {}

    def mark(self) -> Mark:
        return self.queue.mark()

    def wait(self, mark: Mark) -> None:
        self.queue.wait(mark)

    def seconds_between(self, start: Mark, end: Mark) -> float:
        return self.queue.seconds_between(start, end)

    def upload(self, record: Record) -> Uploaded[Record]:
        arrays: Any = record
        parts = list(self.queue.upload(*arrays).split_with_sizes([array.size for array in arrays]))
        for index, array in enumerate(arrays):
            if array.dtype.kind == "f":
                parts[index] = parts[index].view(torch.float64)
            if array.ndim != 1:
                parts[index] = parts[index].view(array.shape)
        return Uploaded(record, arrays._make(parts))

    def download(self, *arrays: Array) -> list[NDArray[Any]]:
        return self.queue.download(arrays)

    def zeros(self, shape: tuple[int, ...], kind: type[int] | type[float]) -> Array:
        return torch.zeros(shape, dtype=torch.int64 if kind is int else torch.float32, device=self._device)

    def start_request(self, row: int, tokens: Sequence[int], options: SamplingOptions) -> None:
        size = self._first_token + len(tokens)
        staged = self.queue.stage(size, torch.int32)
        self._flags[row] = requests.describe_request(staged.numpy(), tokens, options, self._vocab_size)
        self._state[row, :size].copy_(staged, non_blocking=True)
        self._options[row] = options

    def append_tokens(self, rows: Ints, counts: Ints, tokens: Ints) -> None:
        if len(tokens):
            news = self.queue.upload(rows, counts, counts.cumsum() - counts, tokens)
            requests.append_tokens[(len(rows),)](self._state, self._stride, self._vocab_size, news)

    def clear_request(self, row: int) -> None:
        self._state[row].zero_()
        self._flags[row] = 0
        del self._options[row]

    def create_tables(self) -> BlockTables:
        num_blocks = count_blocks(self._max_length + 1 + MAX_CACHED_NODES)
        return BlockTables(self.zeros((self.num_rows, num_blocks), int), self.zeros((self.num_rows,), int))

    def write_blocks(self, tables: BlockTables, rows: Ints, columns: Ints, blocks: Ints) -> None:
        self._scatter(tables.blocks, rows * tables.blocks.shape[1] + columns, blocks)

    def write_computed(self, tables: BlockTables, rows: Ints, counts: Ints) -> None:
        self._scatter(tables.num_computed, rows, counts)

    def upload_trees(self, offered: OfferedTrees, max_depth: int, num_columns: int = 0) -> TreeBatch:
        (num_trees, width), news = offered.kinds.shape, self.queue.upload(*offered)
        capacity = max(num_columns, width)
        trees = self._allocate_trees(news[:num_trees], num_trees, capacity, width, min(max_depth, width))
        reroot[num_trees, max(1, _cdiv(capacity, _TILE))](
            *(self._state, self._stride, self._vocab_size, news, width, int(max_depth)),
            *(trees.ints, trees.floats, trees.sizes, int(capacity)),
            num_warps=2,
        )
        return trees

    def join_trees(self, parts: Sequence[TreeBatch], num_requests: int) -> TreeBatch:
        total, first = sum(part.width for part in parts), 0
        if not total:
            return self.create_trees(self._indices[:num_requests], 0)
        max_depth = max(part.max_depth for part in parts)
        joined = self._allocate_trees(self._indices[:num_requests], num_requests, total, total, max_depth)
        for part in parts:
            if part.width:
                join[num_requests, _cdiv(part.width, _TILE)](
                    *(part.indices, part.ints, part.floats, *part.ints.shape[1:], part.width),
                    *(joined.ints, joined.floats, joined.sizes, first, total, self._padded_rows),
                )
            join_draft_probs(part, joined, first)
            first += part.width
        return joined

    def choose_frontier(
        self, trees: TreeBatch, cached: CachedTrees, growth: Uploaded[Growth], quota: Quota, min_depth: int = 1
    ) -> None:
        self._place_best(trees, cached, growth.device.rooms, quota, int(min_depth), for_target=False)

    def grow(
        self,
        trees: TreeBatch,
        cached: CachedTrees,
        sequences: Uploaded[Sequences],
        growth: Uploaded[Growth],
        packed: PackedBatch,
        logits: Array,
        *,
        min_path_probability: float,
        offered: TreeBatch | None = None,
        vocabulary: Array | None = None,
        shares_logits: bool = False,
    ) -> None:
        assert isinstance(packed, DeviceBatch)
        widths, tables = growth.host.widths, growth.device
        (num_trees, num_depths), size = widths.shape, int(widths.max())
        if not size or not packed.num_logits:
            return
        directives, proposals = None, self._borrow("proposals", packed.num_logits * size)
        if packed.snapshot:
            snapshot = self._take_snapshot(sequences.host, cached, packed.origins) if shares_logits else packed.snapshot
            on_host, indices = list(snapshot.read(self.queue, shares_logits)), sequences.host.indices
            own = logits[: packed.num_logits]
            said, given = direct_draft(self.queue, on_host, own, vocabulary, self._vocab_size, widths, indices, trees)
            directives, proposals = self.queue.upload(said.rows, *said.masks), self.queue.upload(given)
        lists, num_pieces = self._rank_logits(
            cached, sequences, packed, logits, directives, tables.widths, num_depths, size, vocabulary, shares_logits
        )
        max_nodes, capacity = cached.nodes.shape[2], trees.ints.shape[2]
        others, (_, num_others, other_width) = offered or trees, offered.ints.shape if offered else (0, 0, 0)
        append_children[(num_trees,)](
            *(self._state, self._stride, sequences.device.rows, packed.origins),
            *(cached.nodes, cached.starts, cached.ends, max_nodes, int(shares_logits), *self._optional(directives)),
            *(lists, size, num_pieces, proposals, tables.kinds, tables.widths, num_depths),
            *(tables.probabilities, self._edges, growth.host.probabilities.shape[1], float(min_path_probability)),
            *(trees.indices, trees.ints, trees.floats, trees.sizes, capacity),
            *(
                others.ints,
                others.floats,
                num_others * other_width,
                other_width,
                self._padded_pieces,
                self._padded_bins,
            ),
        )
        num_parents = min(cached.num_new, max_nodes) + (0 if shares_logits else packed.max_roots)
        trees.width = min(capacity, trees.width + num_parents * size)
        trees.max_depth += trees.max_depth < num_depths - 1

    def select_nodes(self, trees: TreeBatch, rooms: Ints, max_depths: Ints, rows: Ints, quota: Quota) -> CachedTrees:
        if not trees.width:
            return self._without_nodes(len(rows))
        cached = self.create_cached(len(rows), min(trees.width, int(rooms.max())))
        self._place_best(trees, cached, self.queue.upload(rooms, max_depths, rows), quota, 0, for_target=True)
        return cached

    def pack(
        self,
        tables: BlockTables,
        sequences: Uploaded[Sequences],
        cached: CachedTrees | None,
        bound: BatchShape,
        *,
        max_committed: int,
        vocab_size: int,
        previous_tables: BlockTables | None = None,
    ) -> PackedBatch:
        host, device = sequences.host, sequences.device
        count, num_tokens, max_roots = len(host.rows), int(bound.num_tokens), int(max_committed > 0)
        cached = cached or self._without_nodes(count)
        num_scored, max_nodes = int(host.num_scored.sum()), cached.nodes.shape[2]
        num_logits = min(num_tokens, count * max_roots + num_scored + cached.num_new)
        sizes = [num_tokens] * 4 + [num_logits, count * _SEQUENCE_SIZE, 2 * (count + num_logits)]
        output = self._empty(sum(sizes))
        batches.pack[(1,)](
            *(self._state, self._stride, self._vocab_size, tables.blocks, tables.blocks.shape[1]),
            *(*self._optional(tables.num_computed), *self._optional(previous_tables and previous_tables.blocks)),
            *(device.rows, device.offsets, device.limits, device.num_scored, count),
            *(cached.nodes, cached.starts, cached.ends, max_nodes, int(max_committed), vocab_size),
            *(output, num_tokens, num_logits, self._padded_rows, 512),
            num_warps=8,
        )
        tokens, positions, slots, previous_slots, logit_rows, table, origins = output.split_with_sizes(sizes)
        max_slots = int(host.max_lengths.max()) + (max_nodes if cached.num_new else 0)
        table = table.view(count, _SEQUENCE_SIZE)
        batch = ForwardBatch(
            tokens, positions, slots, logit_rows, table, cached.nodes[1], tables.blocks, max_slots, bound
        )
        flags = int(np.bitwise_or.reduce(self._flags[host.rows]))
        snapshot = self._take_snapshot(host, cached, origins) if num_scored or flags & NEEDS_HOST.value else None
        return DeviceBatch(batch, previous_slots, origins, num_logits, max_roots, flags, snapshot)

    def verify(
        self,
        trees: TreeBatch,
        cached: CachedTrees,
        sequences: Uploaded[Sequences],
        packed: PackedBatch,
        logits: Array,
        num_top: Ints,
    ) -> Accepted:
        assert isinstance(packed, DeviceBatch)
        count, path_size = len(num_top), min(trees.max_depth + 1, MAX_CACHED_NODES)
        max_top, capacity = min(int(num_top.max()), self._vocab_size), trees.ints.shape[2]
        accepted = self._allocate_accepted(count, path_size, max_top, trees.width)
        directives = None
        if packed.snapshot:
            own, num_scored = logits[: packed.num_logits], sequences.host.num_scored
            said = direct_target(self.queue, packed.snapshot, own, num_scored, trees, accepted)
            directives = self.queue.upload(said.rows, *said.masks)
        lists, num_pieces = self._rank_logits(cached, sequences, packed, logits, directives, trees.ints, capacity)
        path = self._borrow("path", count * path_size)
        walk[(count,)](
            *(self._state, self._stride, self._vocab_size, sequences.device.rows, packed.origins),
            *(cached.nodes, cached.ends, cached.nodes.shape[2], *self._optional(directives), lists, num_pieces),
            *(trees.ints, capacity, trees.width, accepted.counts, accepted.tokens, path, path_size),
            *(accepted.is_broken, accepted.predictions, self._padded_pieces),
        )
        if max_top != NO_LOGPROBS:
            size, wanted, stride = max(1, max_top), self.queue.upload(num_top), logits.stride(0)
            lists = self._borrow("lists", packed.num_logits * num_pieces * (size + 1))
            logprobs.list_likeliest[packed.num_logits, num_pieces](
                *(logits, stride, min(logits.shape[1], self._vocab_size), packed.origins, count),
                *(path, path_size, wanted, lists, size, self._piece),
                num_warps=8,
            )
            logprobs.write_logprobs[count, _cdiv(path_size, _DEPTHS)](
                *(logits, stride, path, path_size, wanted, lists, size, num_pieces, accepted.tokens),
                *(accepted.logprobs, accepted.top_ids, accepted.top_logprobs, max_top, _DEPTHS, self._padded_pieces),
            )
        return accepted

    def keep_accepted(
        self, tables: BlockTables, sequences: Uploaded[Sequences], cached: CachedTrees, accepted: Accepted
    ) -> tuple[Array, Array]:
        count, path_size, device = len(sequences.host.rows), accepted.tokens.shape[1], sequences.device
        sources, destinations = self._empty(count, path_size - 1), self._empty(count, path_size - 1)
        batches.keep_accepted[(count,)](
            *(self._state, self._stride, tables.blocks, tables.blocks.shape[1], tables.num_computed),
            *(device.indices, device.rows, device.offsets, cached.nodes, cached.ends, cached.nodes.shape[2]),
            *(accepted.counts, accepted.tokens, path_size, sources, destinations),
        )
        return sources, destinations

    def _place_best(
        self, trees: TreeBatch, cached: CachedTrees, rooms: Array, quota: Quota, min_depth: int, for_target: bool
    ) -> None:
        _, num_trees, max_nodes = cached.nodes.shape
        width, count = trees.width, int(quota.count)
        list_size = min(count, max_nodes, width)
        is_contested = count < num_trees * list_size
        scratch = self._borrow("ranks", 1 + num_trees * (list_size + 2 * width))
        shared = (
            trees.ints,
            trees.sizes,
            trees.ints.shape[2],
            width,
            cached.nodes,
            cached.starts,
            cached.ends,
            max_nodes,
        )
        ranking.rank_nodes[(num_trees,)](
            *(*shared, rooms, scratch, list_size, trees.floats, self._borrow("floats", 2 * num_trees * width)),
            *(self._state, self._stride, min_depth, int(is_contested), for_target),
        )
        if is_contested:
            ranking.find_cutoff[(1,)](scratch, num_trees * list_size, count, 4096, num_warps=16)
            ranking.place_nodes[(num_trees,)](*shared, rooms, scratch, list_size)
        cached.num_new = min(int(quota.num_fixed) + count, num_trees * min(max_nodes, width))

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
        width, size, is_draft = min(logits.shape[1], self._vocab_size), max(1, num_children), num_children > 0
        num_pieces = _cdiv(width, self._piece)
        lists = self._borrow("lists", packed.num_logits * num_pieces * (size + 1))
        shared = (
            *(logits, logits.stride(0), width, *self._optional(vocabulary), self._state, self._stride),
            *(sequences.device.rows, packed.origins, cached.nodes, cached.starts, cached.ends, *cached.nodes.shape[1:]),
            *(int(shares_logits), *self._optional(directives), self._borrow("floats", packed.num_logits)),
        )
        if packed.flags & (SAMPLES if is_draft else TRUNCATES).value:
            find_floors[(packed.num_logits,)](*shared, int(is_draft), self._lanes, num_warps=16)
        rank_pieces[packed.num_logits, num_pieces](
            *shared, table, table_width, lists, size, is_draft, self._piece, num_warps=8
        )
        return lists, num_pieces

    def _take_snapshot(self, sequences: Sequences, cached: CachedTrees, origins: Tensor) -> Snapshot:
        on_host = {}
        for tree in np.flatnonzero(self._flags[sequences.rows] & NEEDS_HOST.value).tolist():
            row, most = int(sequences.rows[tree]), int(sequences.offsets[tree] + sequences.max_lengths[tree])
            state = self._state[row]
            length, tokens = self.download(state[LENGTH.value], state[self._first_token : self._first_token + most])
            on_host[tree] = self._options[row], length, tokens
        pairs, nodes, starts, ends = self.download(origins, cached.nodes, cached.starts, cached.ends)
        return Snapshot(self.mark(), pairs, nodes, starts, ends, on_host)

    def _scatter(self, table: Tensor | None, offsets: Ints, values: Ints) -> None:
        if count := len(offsets):
            requests.scatter[(_cdiv(count, 256),)](table, self.queue.upload(offsets, values), count, 256)

    def _optional(self, array: Tensor | None) -> tuple[Tensor, int]:
        """Returns an array and whether to read it, since passing None would compile another kernel."""
        return (self._indices, 0) if array is None else (array, 1)

    def _without_nodes(self, num_trees: int) -> CachedTrees:
        if num_trees not in self._no_nodes:
            self._no_nodes[num_trees] = self.create_cached(num_trees, 1)
        return self._no_nodes[num_trees]

    def _borrow(self, name: str, size: int) -> Tensor:
        """Returns working memory that lasts until the next operation. It holds integers, unless it is "floats"."""
        if self._scratch.get(name, (-1,))[0] < size:
            dtype = torch.float32 if name == "floats" else torch.int64
            self._scratch[name] = 2 * size, self._empty(2 * size + 1, dtype=dtype)
        return self._scratch[name][1]

    def _empty(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _allocate_trees(self, indices: Tensor, count: int, capacity: int, width: int, max_depth: int) -> TreeBatch:
        floats = self._empty(_NUM_FLOATS, count, capacity, dtype=torch.float32)
        return TreeBatch(
            indices, self._empty(_NUM_INTS, count, capacity), floats, self._empty(count), width, int(max_depth)
        )

    def _allocate_accepted(self, count: int, path_size: int, max_top: int, width: int) -> Accepted:
        top_shape = count, path_size, max(0, max_top)
        return Accepted(
            counts=self._empty(count),
            tokens=self._empty(count, path_size),
            logprobs=self._empty(count, path_size, dtype=torch.float32),
            top_ids=self._empty(*top_shape),
            top_logprobs=self._empty(*top_shape, dtype=torch.float32),
            is_broken=self._empty(count),
            predictions=self._empty(count, width),
        )
