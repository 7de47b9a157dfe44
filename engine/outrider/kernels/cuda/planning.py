"""The Triton kernel that turns a ForwardBatch into a TritonBatch. batch_metadata.py describes what it writes."""

import triton
import triton.language as tl

from outrider.core.batch import PADDING, SequenceField

_PADDING = tl.constexpr(PADDING)
SEQUENCE_FIELDS = tl.constexpr(len(SequenceField))
FIRST_TOKEN = tl.constexpr(SequenceField.FIRST_TOKEN.value)
NUM_TOKENS = tl.constexpr(SequenceField.NUM_TOKENS.value)
_FIRST_SLOT = tl.constexpr(SequenceField.FIRST_SLOT.value)
_TREE_START = tl.constexpr(SequenceField.TREE_START.value)
_TABLE_ROW = tl.constexpr(SequenceField.TABLE_ROW.value)
_CHUNK = tl.constexpr(256)
TASK_FIELDS = tl.constexpr(8)
MASK_BITS = tl.constexpr(64)

# These vary from pass to pass, which must not compile the kernel again.
_ARRAYS = ["tokens", "positions", "slot_mapping", "logit_rows", "sequences", "parents", "block_tables"]
_COUNTS = ["num_tokens", "num_logits", "num_sequences", "parents_stride", "tables_stride", "size", "capacity"]
_BOUNDS = ["max_nodes", "padding_slot", "min_prefill", "decode_tasks", "prefill_tasks", "decode_parts"]


@triton.jit(do_not_specialize=_ARRAYS + _COUNTS + _BOUNDS)
def plan_batch(
    tokens,
    positions,
    slot_mapping,
    logit_rows,
    sequences,
    parents,
    block_tables,
    columns,
    tasks,
    paths,
    tree_masks,
    used_sequences,
    num_used_sequences,
    num_tokens,
    num_logits,
    num_sequences,
    parents_stride,
    tables_stride,
    size,
    capacity,
    max_nodes,
    padding_slot,
    min_prefill,
    decode_tasks,
    prefill_tasks,
    decode_parts,
    DECODE_TOKENS: tl.constexpr,
    PREFILL_TOKENS: tl.constexpr,
    DECODE_SPLITS: tl.constexpr,
    PREFILL_SPLITS: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
    SPLIT_SIZE: tl.constexpr,
):
    """A program takes one sequence and one kind of tile. After the last sequence, one more writes the padding."""
    index, is_prefill, lanes = tl.program_id(0), tl.program_id(1) == 1, tl.arange(0, _CHUNK)
    tile_tokens = tl.where(is_prefill, PREFILL_TOKENS, DECODE_TOKENS)
    extra_splits = tl.where(is_prefill, PREFILL_SPLITS, DECODE_SPLITS)
    tasks += tl.where(is_prefill, decode_tasks, 0) * TASK_FIELDS

    # Only a context that is longer than an even share of the pass's work is split, which bounds the extra splits.
    work, num_used = tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.int64)
    for first in range(0, num_sequences, _CHUNK):
        counts, own_counts, lengths = _load_sizes(sequences, first + lanes, num_sequences, min_prefill, is_prefill)
        work += (own_counts + tile_tokens - 1) // tile_tokens * lengths
        num_used += counts
    share = tl.maximum(tl.sum(work) // extra_splits + 1, MIN_SPLIT)

    tasks_before, parts_before = tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.int64)
    own_splits, num_wanted = tl.zeros([_CHUNK], tl.int64), tl.zeros([1], tl.int64)
    used_before = tl.zeros([_CHUNK], tl.int64)
    for first in range(0, tl.minimum(index + 1, num_sequences), _CHUNK):
        counts, own_counts, lengths = _load_sizes(sequences, first + lanes, num_sequences, min_prefill, is_prefill)
        tiles = (own_counts + tile_tokens - 1) // tile_tokens
        splits = tl.where(lengths > share, (lengths - 1) // (SPLIT_SIZE if SPLIT_SIZE > 0 else share) + 1, 1)
        wanted = tiles * (splits - 1)
        splits = tl.where(num_wanted + tl.cumsum(wanted, 0) <= extra_splits, splits, 1)  # a fixed size may want more
        num_wanted += tl.sum(wanted)
        tasks_before += tl.where(first + lanes < index, tiles * splits, 0)
        parts_before += tl.where((first + lanes < index) & (splits > 1), own_counts * splits, 0)
        used_before += tl.where((first + lanes < index) & (counts > 0), 1, 0)
        own_splits += tl.where((first + lanes == index) & (tiles > 0), splits, 0)
    first_task, num_splits = tl.sum(tasks_before), tl.sum(own_splits)

    if index == num_sequences:
        num_tasks = tl.where(is_prefill, prefill_tasks, decode_tasks)
        for first in range(first_task.to(tl.int32), num_tasks, _CHUNK):
            tl.store(tasks + (first + lanes) * TASK_FIELDS, 0, first + lanes < num_tasks)
        tl.store(num_used_sequences, tl.sum(used_before))
        end_token = tl.sum(num_used)
        for first in range(0, tl.where(is_prefill, 0, size), _CHUNK):
            rows = first + lanes
            is_row, is_given = rows < size, rows < num_tokens
            slots = tl.load(slot_mapping + rows, is_given, _PADDING)
            tl.store(columns + rows, tl.load(tokens + rows, is_given, 0), is_row)
            tl.store(columns + capacity + rows, tl.load(positions + rows, is_given, 0), is_row)
            tl.store(columns + 2 * capacity + rows, tl.where(slots == _PADDING, padding_slot, slots), is_row)
            tl.store(columns + 3 * capacity + rows, tl.load(logit_rows + rows, rows < num_logits, 0), is_row)
            tl.store(columns + 4 * capacity + rows, 0, is_row & (rows >= end_token))
    elif num_splits > 0:
        sequence = sequences + index * SEQUENCE_FIELDS
        first_token, count = tl.load(sequence + FIRST_TOKEN), tl.load(sequence + NUM_TOKENS)
        first_slot, tree_start = tl.load(sequence + _FIRST_SLOT), tl.load(sequence + _TREE_START)
        table = (block_tables + tl.load(sequence + _TABLE_ROW) * tables_stride).to(tl.int64)
        used = used_sequences + tl.sum(used_before) * SEQUENCE_FIELDS
        tl.store(used, first_token)
        tl.store(used + 1, count)
        tl.store(used + 2, first_slot)
        tl.store(used + 3, tree_start)
        tl.store(used + 4, table)
        first_part = tl.sum(parts_before) + tl.where(is_prefill, decode_parts, 0)
        num_tiles = (count + tile_tokens - 1) // tile_tokens
        for first in range(0, (num_tiles * num_splits).to(tl.int32), _CHUNK):
            # A prompt's last tiles take longest, so they start first.
            steps = (num_tiles - 1 - (first + lanes) // num_splits) * tile_tokens
            task, is_task = tasks + (first_task + first + lanes) * TASK_FIELDS, steps >= 0
            tl.store(task, tl.minimum(count - steps, tile_tokens), is_task)
            tl.store(task + 1, first_token + steps, is_task)
            tl.store(task + 2, first_slot + steps, is_task)
            tl.store(task + 3, tree_start, is_task)
            tl.store(task + 4, table, is_task)
            tl.store(task + 5, (first + lanes) % num_splits, is_task)
            tl.store(task + 6, num_splits, is_task)
            tl.store(task + 7, first_part + steps * num_splits, is_task)
        for first in range(0, count.to(tl.int32), _CHUNK):
            rows, is_row = first_token + first + lanes, first + lanes < count
            tl.store(columns + 4 * capacity + rows, num_splits, is_row)
            tl.store(columns + 5 * capacity + rows, first_part + (first + lanes) * num_splits, is_row)
            if first_slot + count > tree_start:
                _trace_ancestors(
                    parents + index * parents_stride,
                    paths + rows * max_nodes,
                    tree_masks + rows * (max_nodes // MASK_BITS + 1),
                    tl.where(is_row, first_slot + first + lanes - tree_start, -1),
                    tl.load(positions + rows, is_row, 0) - tree_start,
                    is_row,
                    tree_start,
                    first_slot + count,
                )


@triton.jit
def _load_sizes(sequences, indices, num_sequences, min_prefill, is_prefill):
    """Returns the sequences' numbers of tokens, the same where they take this kind of tile, and their lengths."""
    rows, inside = sequences + indices * SEQUENCE_FIELDS, indices < num_sequences
    counts = tl.load(rows + NUM_TOKENS, inside, 0)
    own_counts = tl.where((counts >= min_prefill) == is_prefill, counts, 0)
    return counts, own_counts, tl.load(rows + _FIRST_SLOT, inside, 0) + counts


@triton.jit
def _trace_ancestors(parents, paths, tree_masks, nodes, depths, is_row, tree_start, end_slot):
    """Walks from each node up to the root, and so from the mask's last word to its first. Other tokens are negative."""
    num_words = ((end_slot - 1) // MASK_BITS - tree_start // MASK_BITS + 1).to(tl.int32)
    ones = tl.full([_CHUNK], 1, tl.int64)
    for words_done in range(num_words):
        word = num_words - 1 - words_done
        first_node = tl.maximum(word * MASK_BITS - tree_start % MASK_BITS, 0)
        bits = tl.where(word == 0, ~(-ones << (tree_start % MASK_BITS)), 0)  # the slots before the tree
        while tl.max(nodes) >= first_node:
            is_here = nodes >= first_node
            bits |= tl.where(is_here, ones << ((tree_start + nodes) & (MASK_BITS - 1)), 0)
            tl.store(paths + depths, tree_start + nodes, is_here)
            depths = tl.where(is_here, depths - 1, depths)
            nodes = tl.where(is_here, tl.load(parents + nodes, is_here, 0), nodes)
        tl.store(tree_masks + word, bits, is_row)
