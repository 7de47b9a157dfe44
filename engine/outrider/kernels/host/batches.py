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
    runs = np.arange(len(counts)).repeat(counts)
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
    computed = np.maximum(lengths - 1, 0) if tables.num_computed is None else tables.num_computed[rows]
    wanted = np.maximum(np.minimum(lengths - computed, sequences.limits), 0)
    committed = np.maximum(np.minimum(wanted, max_committed - (wanted.cumsum() - wanted)), 0)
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
    previous_slots = find_slots(tables.blocks, own_rows, np.maximum(previous, 0))
    if previous_tables:
        others = find_slots(previous_tables.blocks, own_rows, (previous + offsets[owners]) * ~is_node)
        previous_slots = np.where(is_node, previous_slots, others)

    has_root = (committed > 0) & (computed + committed == lengths)
    num_logits = sequences.num_scored + has_root + cached.ends - cached.starts
    batch = ForwardBatch(
        tokens * (tokens < vocab_size),
        np.where(is_node, tree_starts - 1 + depths, slots),
        find_slots(tables.blocks, own_rows, slots),
        (steps >= (counts - num_logits)[owners]).nonzero()[0],
        np.array([counts.cumsum() - counts, counts, first_slots, lengths, rows]).T,
        cached.nodes[1],
        tables.blocks,
        max((first_slots + counts).tolist()),
        BatchShape.of_arrays(counts, first_slots),
    )
    return HostBatch(batch, previous_slots, num_logits.cumsum() - num_logits, has_root)


def keep_accepted(
    all_lengths: Ints, tables: BlockTables, sequences: Sequences, cached: CachedTrees, accepted: Accepted
) -> tuple[Ints, Ints]:
    assert tables.num_computed is not None
    rows, num_accepted = sequences.rows, accepted.counts[sequences.indices] - 1
    starts, last = tables.num_computed[rows], all_lengths[rows] - sequences.offsets - 1
    owners, nodes = _find_paths(cached, accepted.tokens[sequences.indices], num_accepted)
    depths = cached.nodes[2, owners, nodes] - 1
    moves = np.full((2, len(rows), max(0, *num_accepted.tolist())), PADDING)
    moves[:, owners, depths] = find_slots(tables.blocks, rows[owners], starts[owners] + np.array([nodes, depths]))
    ends = starts + np.bincount(owners, minlength=len(rows))
    tables.num_computed[rows] = np.maximum(np.minimum(ends, last), 0)
    return moves[0], moves[1]


def _find_paths(cached: CachedTrees, emitted: Ints, num_accepted: Ints) -> Ints:
    """Returns [2, nodes]: the tree and the index of each cached node on an accepted path."""
    tokens, parents, depths = cached.nodes[:3, :, : max(cached.ends.tolist())]
    is_in_reach = (np.arange(tokens.shape[1]) < cached.ends[:, None]) & (depths <= num_accepted[:, None])
    owners, nodes = is_in_reach.nonzero()
    is_hit = tokens[owners, nodes] == emitted[owners, depths[owners, nodes] - 1]
    owners, nodes = owners[is_hit], nodes[is_hit]
    # The hits are about as few as the emitted tokens. A parent comes before its children, and the first of equals wins.
    tips: dict[int, int] = {}
    path = []
    for owner, node, parent in zip(owners.tolist(), nodes.tolist(), parents[owners, nodes].tolist(), strict=True):
        if parent == tips.get(owner, ROOT):
            tips[owner] = node
            path.append((owner, node))
    return np.array(path, np.int64).reshape(-1, 2).T
