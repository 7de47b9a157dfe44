"""Lays a step's sequences out as a forward pass, and finds what to keep of it afterwards."""

from dataclasses import dataclass

import numpy as np

from outrider.core.batch import PADDING, BatchShape, ForwardBatch, Ints, find_slots
from outrider.step.records import Accepted, BlockTables, PackedBatch, Sequences
from outrider.step.trees import CachedTrees
from outrider.tree import ROOT


@dataclass(slots=True)
class HostBatch(PackedBatch):
    """A sequence's logits are those of its scored tokens, of its root if it `has_root`, and of its new nodes."""

    first_logits: Ints
    has_root: np.ndarray


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For items that lie end to end in runs of these lengths, returns each item's run, and its index in the run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]


def pack(
    all_tokens: Ints,
    all_lengths: Ints,
    tables: BlockTables,
    sequences: Sequences,
    cached: CachedTrees,
    max_committed: int,
    vocab_size: int,
    previous_tables: BlockTables | None,
) -> HostBatch:
    rows, offsets = sequences.rows, sequences.offsets
    lengths = all_lengths[rows] - offsets
    computed = (lengths - 1).clip(0) if tables.num_computed is None else tables.num_computed[rows]
    wanted = np.minimum(lengths - computed, sequences.limits).clip(0)
    committed = np.minimum(wanted, max_committed - (wanted.cumsum() - wanted)).clip(0)
    if tables.num_computed is not None:
        tables.num_computed[rows] += committed
    counts = committed + cached.ends - cached.starts
    first_slots = np.where(committed > 0, computed, lengths + cached.starts)

    owners, steps = spread(counts)
    slots, tree_starts, own_rows = first_slots[owners] + steps, lengths[owners], rows[owners]
    is_node = slots >= tree_starts
    node_tokens, parents, depths = cached.nodes[:3, owners, (slots - tree_starts) * is_node]
    tokens = np.where(is_node, node_tokens, all_tokens[own_rows, (slots + offsets[owners]) * ~is_node])
    previous = np.where(is_node, tree_starts + parents, slots - 1)
    previous_slots = find_slots(tables.blocks, own_rows, previous.clip(0))
    if previous_tables:
        others = find_slots(previous_tables.blocks, own_rows, (previous + offsets[owners]) * ~is_node)
        previous_slots = np.where(is_node, previous_slots, others)

    has_root = (committed > 0) & (computed + committed == lengths)
    num_logits = sequences.num_scored + has_root + cached.ends - cached.starts
    batch = ForwardBatch(
        tokens * (tokens < vocab_size),
        np.where(is_node, tree_starts - 1 + depths, slots),
        find_slots(tables.blocks, own_rows, slots),
        np.flatnonzero(steps >= (counts - num_logits)[owners]),
        np.array([counts.cumsum() - counts, counts, first_slots, lengths, rows]).T,
        cached.nodes[1],
        tables.blocks,
        int((first_slots + counts).max()),
        BatchShape.of_arrays(counts, first_slots),
    )
    return HostBatch(batch, previous_slots, num_logits.cumsum() - num_logits, has_root)


def keep_accepted(
    all_lengths: Ints, tables: BlockTables, sequences: Sequences, cached: CachedTrees, accepted: Accepted
) -> tuple[Ints, Ints]:
    assert tables.num_computed is not None
    rows, num_accepted = sequences.rows, accepted.counts[sequences.indices] - 1
    emitted = accepted.tokens[sequences.indices]
    tokens, parents = cached.nodes[:2, :, : max(1, cached.ends.max())]
    is_cached = np.arange(tokens.shape[1]) < cached.ends[:, None]
    path = np.full((len(rows), max(0, num_accepted.max())), PADDING)
    node, goes_on = np.full(len(rows), ROOT), num_accepted > 0
    for depth in range(path.shape[1]):
        matches = is_cached & (parents == node[:, None]) & (tokens == emitted[:, depth, None])
        node, goes_on = matches.argmax(1), goes_on & matches.any(1) & (depth < num_accepted)
        path[goes_on, depth] = node[goes_on]

    is_kept, starts = path != PADDING, tables.num_computed[rows, None]
    sources = np.where(is_kept, find_slots(tables.blocks, rows[:, None], (starts + path) * is_kept), PADDING)
    slots = (starts + np.arange(path.shape[1])) * is_kept
    destinations = np.where(is_kept, find_slots(tables.blocks, rows[:, None], slots), PADDING)
    last = all_lengths[rows] - sequences.offsets - 1
    tables.num_computed[rows] = np.minimum(starts[:, 0] + is_kept.sum(1), last).clip(0)
    return sources, destinations
