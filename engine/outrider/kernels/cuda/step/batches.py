"""Lays a step's sequences out as a forward pass, and finds what to keep of it, as kernels/host/batches.py does."""

import triton
import triton.language as tl

from outrider.kernels.cuda.step.constants import (
    BLOCK_SIZE,
    FIRST_SLOT,
    FIRST_TOKEN,
    LENGTH,
    MARKS,
    MAX_NODES,
    NODE_DEPTH,
    NODE_PARENT,
    NODE_TOKEN,
    NUM_TOKENS,
    PADDING,
    ROOT,
    SEQUENCE_SIZE,
    TABLE_ROW,
    TREE_START,
)
from outrider.kernels.cuda.step.jit import kernel


@triton.jit
def _find_slots(blocks, slots, mask, other):
    """`blocks` is the sequences' own rows of the table."""
    return tl.where(mask, tl.load(blocks + slots // BLOCK_SIZE, mask, 0) * BLOCK_SIZE + slots % BLOCK_SIZE, other)


@kernel
def pack(
    state,
    stride,
    vocab_size,
    blocks,
    num_blocks,
    num_computed,
    is_counted,
    previous_blocks,
    has_previous,
    rows,
    offsets,
    limits,
    num_scored,
    num_sequences,
    nodes,
    starts,
    ends,
    max_nodes,
    max_committed,
    model_vocab_size,
    output,
    num_tokens,
    num_logits,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
):
    """One program, since each sequence's place depends on all before it.

    `output` is the tokens, positions, slots and previous slots, the logit rows, the sequences, and the origins. Those
    are pairs: for each sequence, its first row of logits after the scored ones and whether that is its root's; and
    then for each row of logits, its sequence (or -1 if it is not sampled) and its node.
    """
    logit_rows = output + 4 * num_tokens
    table = logit_rows + num_logits
    origins = table + SEQUENCE_SIZE * num_sequences

    sequences = tl.arange(0, ROWS)
    exists, has_count = sequences < num_sequences, sequences < num_sequences * is_counted
    row = tl.load(rows + sequences, exists, 0)
    lengths = tl.load(state + row * stride + LENGTH, exists, 0) - tl.load(offsets + sequences, exists, 0)
    computed = tl.where(has_count, tl.load(num_computed + row, has_count, 0), lengths - 1)
    computed = tl.maximum(computed, 0)
    wanted = tl.maximum(tl.minimum(lengths - computed, tl.load(limits + sequences, exists, 0)), 0)
    committed = tl.maximum(tl.minimum(wanted, max_committed - (tl.cumsum(wanted, 0) - wanted)), 0)
    start = tl.load(starts + sequences, exists, 0)
    num_new = tl.load(ends + sequences, exists, 0) - start
    has_root = ((committed > 0) & (computed + committed == lengths)).to(tl.int64)
    counts, logit_counts = committed + num_new, tl.load(num_scored + sequences, exists, 0) + has_root + num_new
    total, total_logits, entry = tl.sum(counts), tl.sum(logit_counts), table + SEQUENCE_SIZE * sequences
    tl.store(entry + FIRST_TOKEN, tl.cumsum(counts, 0) - counts, exists)
    tl.store(entry + NUM_TOKENS, counts, exists)
    tl.store(entry + FIRST_SLOT, tl.where(committed > 0, computed, lengths + start), exists)
    tl.store(entry + TREE_START, lengths, exists)
    tl.store(entry + TABLE_ROW, row, exists)
    tl.store(origins + 2 * sequences, tl.cumsum(logit_counts, 0) - has_root - num_new, exists)
    tl.store(origins + 2 * sequences + 1, has_root, exists)
    tl.debug_barrier()
    tl.store(num_computed + row, computed + committed, has_count)

    for first in range(0, num_tokens, SIZE):
        indices = first + tl.arange(0, SIZE)
        inside, is_token = indices < num_tokens, indices < tl.minimum(total, num_tokens)
        owners, span = tl.zeros([SIZE], tl.int32), num_sequences
        while span > 1:  # the last sequence that starts at or before each token
            middle = owners + span // 2
            owners = tl.where(tl.load(table + SEQUENCE_SIZE * middle + FIRST_TOKEN) <= indices, middle, owners)
            span -= span // 2
        owner = table + SEQUENCE_SIZE * owners
        steps, tree_starts = indices - tl.load(owner + FIRST_TOKEN), tl.load(owner + TREE_START)
        slots, own_rows = tl.load(owner + FIRST_SLOT) + steps, tl.load(owner + TABLE_ROW)
        is_node, is_committed = is_token & (slots >= tree_starts), is_token & (slots < tree_starts)
        node, field = nodes + owners * max_nodes + slots - tree_starts, num_sequences * max_nodes
        places = slots + tl.load(offsets + owners)
        tokens = tl.load(state + own_rows * stride + MARKS + vocab_size + places, is_committed, 0)
        tokens += tl.load(node + NODE_TOKEN * field, is_node, 0).to(tl.int32)
        positions = tl.where(is_node, tree_starts - 1 + tl.load(node + NODE_DEPTH * field, is_node, 0), slots)
        before = tl.where(is_node, tree_starts + tl.load(node + NODE_PARENT * field, is_node, 0), slots - 1)
        own_blocks, is_foreign = blocks + own_rows * num_blocks, tl.where(has_previous != 0, is_committed, False)
        previous = _find_slots(own_blocks, tl.maximum(before, 0), is_token, tl.where(has_previous != 0, 0, PADDING))
        previous = _find_slots(previous_blocks + own_rows * num_blocks, tl.maximum(places - 1, 0), is_foreign, previous)
        tl.store(output + indices, tl.where(tokens < model_vocab_size, tokens, 0), inside)
        tl.store(output + num_tokens + indices, tl.where(is_token, positions, 0), inside)
        tl.store(output + 2 * num_tokens + indices, _find_slots(own_blocks, slots, is_token, PADDING), inside)
        tl.store(output + 3 * num_tokens + indices, previous, inside)

        num_sampled = tl.load(origins + 2 * owners + 1) + tl.load(ends + owners) - tl.load(starts + owners)
        rank = steps - (tl.load(owner + NUM_TOKENS) - num_sampled)  # negative for a scored token
        logits = tl.load(origins + 2 * owners) + rank
        has_logits = is_token & (rank >= -tl.load(num_scored + owners)) & (logits < num_logits)
        tl.store(logit_rows + logits, indices, has_logits)
        tl.store(origins + 2 * (num_sequences + logits), tl.where(rank >= 0, owners, -1), has_logits)
        tl.store(origins + 2 * (num_sequences + logits) + 1, tl.where(is_node, slots - tree_starts, ROOT), has_logits)
        is_padding = (indices >= total_logits) & (indices < num_logits)
        tl.store(logit_rows + indices, 0, is_padding)
        tl.store(origins + 2 * (num_sequences + indices), -1, is_padding)
        tl.store(origins + 2 * (num_sequences + indices) + 1, ROOT, is_padding)


@triton.jit
def read_tree(nodes, ends, max_nodes):
    """Returns the tokens and parents of this program's cached tree. Past its end they match no node."""
    tree, places = tl.program_id(0), tl.arange(0, MAX_NODES)
    own, field, exists = (
        nodes + tree * max_nodes + places,
        tl.num_programs(0) * max_nodes,
        places < tl.load(ends + tree),
    )
    return tl.load(own + NODE_TOKEN * field, exists, -1), tl.load(own + NODE_PARENT * field, exists, ROOT - 1)


@triton.jit
def find_child(tokens, parents, node, token):
    """Returns the node's first child with this token, or MAX_NODES."""
    return tl.min(tl.where((parents == node) & (tokens == token), tl.arange(0, MAX_NODES), MAX_NODES))


@kernel
def keep_accepted(
    state,
    stride,
    blocks,
    num_blocks,
    num_computed,
    indices,
    rows,
    offsets,
    nodes,
    ends,
    max_nodes,
    counts,
    emitted,
    path_size,
    sources,
    destinations,
):
    """A program for each sequence. The sources and destinations are [sequences, path_size - 1]."""
    tree, depths = tl.program_id(0), tl.arange(0, MAX_NODES)
    index, row = tl.load(indices + tree), tl.load(rows + tree)
    tokens, parents = read_tree(nodes, ends, max_nodes)
    path, node, depth = tl.full([MAX_NODES], MAX_NODES, tl.int32), tl.full([], ROOT, tl.int32), 0
    num_accepted = tl.load(counts + index) - 1
    while (depth < num_accepted) & (node < MAX_NODES):
        node = find_child(tokens, parents, node, tl.load(emitted + index * path_size + depth))
        path = tl.where(depths == depth, node, path)
        depth += 1
    start, is_kept, own_blocks = tl.load(num_computed + row), path < MAX_NODES, blocks + row * num_blocks
    entries, inside = tree * (path_size - 1) + depths, depths < path_size - 1
    tl.store(sources + entries, _find_slots(own_blocks, start + path, is_kept, PADDING), inside)
    tl.store(destinations + entries, _find_slots(own_blocks, start + depths, is_kept, PADDING), inside)
    last = tl.load(state + row * stride + LENGTH) - tl.load(offsets + tree) - 1
    end = tl.maximum(tl.minimum(start + tl.sum(is_kept.to(tl.int32)), last), 0)
    tl.debug_barrier()
    tl.store(num_computed + row, end)
