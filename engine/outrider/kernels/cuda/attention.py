"""Paged attention under a tree mask, in Triton. batch_metadata.py describes the batch that it reads.

A program takes a tile of queries that share a KV head, and one split of their context. `combine` merges the splits.
Scores are in powers of two, so `scale` and `CAP` include log2(e).
"""

import math

import triton
import triton.language as tl

from outrider.core import block_manager
from outrider.kernels.cuda.planning import MASK_BITS, TASK_FIELDS

_BLOCK_SIZE = tl.constexpr(block_manager.BLOCK_SIZE)
_LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, since a split may hold nothing that a query sees


@triton.jit(do_not_specialize=["window", "max_nodes"])
def attend(
    qkv,
    cache,
    pages,
    output,
    parts,
    part_weights,
    tasks,
    positions,
    paths,
    tree_masks,
    sinks,
    scale,
    window,
    max_nodes,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    NEW_KV_HEADS: tl.constexpr,
    CAP: tl.constexpr,
):
    task = tasks + tl.program_id(1) * TASK_FIELDS
    if tl.load(task) > 0:
        num_tokens, first_token, first_slot, tree_start, blocks, split, num_splits, first_part = load_task(task)
        steps, heads, query = load_queries(
            qkv, first_token, num_tokens, HEADS, KV_HEADS, NEW_KV_HEADS, DIM, PADDED_DIM, QUERIES
        )
        tokens, own_slots, end_slot = first_token + steps, first_slot + steps, first_slot + num_tokens
        # Slots rise along a path as positions do, so a window is a first slot, even if that is an ancestor's.
        oldest = tl.maximum(tl.load(positions + tokens).to(tl.int32) - window + 1, 0)
        is_node = oldest >= tree_start
        oldest = tl.where(is_node, tl.load(paths + tokens * max_nodes + oldest - tree_start, is_node, 0), oldest)

        first_read = tl.min(oldest)  # the blocks before its own may have lost their pages
        begin = first_read // KEYS * KEYS
        span = ((end_slot - begin - 1) // (KEYS * num_splits) + 1) * KEYS
        start = begin + split * span
        stop = tl.minimum(start + span, end_slot)
        peak = tl.full([QUERIES], NO_PEAK, tl.float32)
        total = tl.full([QUERIES], 0, tl.float32)
        sums = tl.full([QUERIES, PADDED_DIM], 0, tl.float32)

        # Every query sees the whole of these tiles of keys, so they need no mask.
        shared_start = tl.maximum((tl.max(oldest) + KEYS - 1) // KEYS * KEYS, start)
        shared_stop = tl.minimum(tl.minimum(first_slot + 1, tree_start), stop) // KEYS * KEYS
        for first in range(shared_start, shared_stop, KEYS):
            keys, values = load_keys(cache, pages, blocks, first + tl.arange(0, KEYS), None, KV_HEADS, DIM, PADDED_DIM)
            scores = score(query, keys, scale, CAP)
            peak, total, sums = accumulate(peak, total, sums, scores, values)

        num_shared = tl.maximum(shared_stop - shared_start, 0)
        token_masks = tree_masks + tokens * (max_nodes // MASK_BITS + 1)
        for offset in range(start, stop - num_shared, KEYS):
            first = tl.where(offset < shared_start, offset, offset + num_shared)
            slots = first + tl.arange(0, KEYS)
            sees_nodes = tl.minimum(first + KEYS - 1, own_slots) >= tree_start
            bits = tl.load(token_masks + (first // MASK_BITS - tree_start // MASK_BITS), sees_nodes, -1)
            visible = ((bits[:, None] >> (slots % MASK_BITS).to(tl.int64)[None, :]) & 1) != 0
            visible &= (oldest[:, None] <= slots[None, :]) & (slots[None, :] <= own_slots[:, None])
            is_read = (first_read <= slots) & (slots < stop)
            keys, values = load_keys(cache, pages, blocks, slots, is_read, KV_HEADS, DIM, PADDED_DIM)
            scores = score(query, keys, scale, CAP)
            peak, total, sums = accumulate(peak, total, sums, tl.where(visible, scores, -float("inf")), values)

        is_query = tl.arange(0, QUERIES) < num_tokens * (HEADS // KV_HEADS)
        if num_splits == 1:
            store_rows(
                output, tokens * HEADS + heads, normalize(peak, total, sums, sinks, heads), is_query, DIM, PADDED_DIM
            )
        else:
            places = (first_part + steps * num_splits + split) * HEADS + heads
            store_part(parts, part_weights, places, peak, total, sums, is_query, DIM, PADDED_DIM)


@triton.jit
def combine(
    output,
    parts,
    part_weights,
    split_counts,
    first_parts,
    sinks,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    """Merges one token's splits, so many at once, for the query heads of one KV head. Padding gets zeros."""
    token, members, columns = tl.program_id(1), tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)
    num_splits = tl.load(split_counts + token).to(tl.int32)
    if num_splits != 1:
        heads = tl.program_id(0) * (HEADS // KV_HEADS) + tl.minimum(members, HEADS // KV_HEADS - 1)
        first_part = tl.load(first_parts + token)
        peak = tl.full([PADDED_GROUP], NO_PEAK, tl.float32)
        total = tl.full([PADDED_GROUP], 0, tl.float32)
        sums = tl.full([PADDED_GROUP, PADDED_DIM], 0, tl.float32)
        for first in range(0, num_splits, AT_ONCE):
            splits = first + tl.arange(0, AT_ONCE)[:, None]
            places, is_part = (first_part + splits) * HEADS + heads[None, :], splits < num_splits
            peaks = tl.load(part_weights + 2 * places, is_part, NO_PEAK)
            totals = tl.load(part_weights + 2 * places + 1, is_part, 0.0)
            inside = is_part[:, :, None] & (columns < DIM)[None, None, :]
            part_sums = tl.load(parts + places[:, :, None] * DIM + columns[None, None, :], inside, 0.0)
            new_peak = tl.maximum(peak, tl.max(peaks, 0))
            weights, fade = tl.exp2(peaks - new_peak[None, :]), tl.exp2(peak - new_peak)
            sums = sums * fade[:, None] + tl.sum(part_sums * weights[:, :, None], 0)
            total = total * fade + tl.sum(totals * weights, 0)
            peak = new_peak
        total = tl.where(num_splits == 0, 1.0, total)
        store_rows(
            output,
            token * HEADS + heads,
            normalize(peak, total, sums, sinks, heads),
            members < HEADS // KV_HEADS,
            DIM,
            PADDED_DIM,
        )


@triton.jit
def load_task(task):
    return (
        tl.load(task).to(tl.int32),
        tl.load(task + 1).to(tl.int32),
        tl.load(task + 2).to(tl.int32),
        tl.load(task + 3).to(tl.int32),
        tl.load(task + 4).to(tl.pointer_type(tl.int64)),
        tl.load(task + 5).to(tl.int32),
        tl.load(task + 6).to(tl.int32),
        tl.load(task + 7).to(tl.int32),
    )


@triton.jit
def load_queries(
    qkv,
    first_token,
    num_tokens,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    NEW_KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
):
    """Returns each query's token in the tile, its head, and the query. Spare rows repeat the last token."""
    rows, columns = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    steps = tl.minimum(rows // (HEADS // KV_HEADS), num_tokens - 1)
    heads = tl.program_id(0) * (HEADS // KV_HEADS) + rows % (HEADS // KV_HEADS)
    places = (first_token + steps) * (HEADS + 2 * NEW_KV_HEADS) + heads
    return steps, heads, tl.load(qkv + places[:, None] * DIM + columns, columns < DIM, 0.0)


@triton.jit
def load_keys(
    cache, pages, blocks, slots, is_slot, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
):
    """Returns the keys and the values. With None for `is_slot`, all the slots exist. `pages` may be None too."""
    columns = tl.arange(0, PADDED_DIM)[None, :]
    if is_slot is None:
        block, inside = tl.load(blocks + slots // _BLOCK_SIZE), columns < DIM
    else:
        block, inside = tl.load(blocks + slots // _BLOCK_SIZE, is_slot, 0), is_slot[:, None] & (columns < DIM)
    if pages is not None:
        block = tl.load(pages + block)
    places = (block * _BLOCK_SIZE + slots % _BLOCK_SIZE) * 2 * KV_HEADS + tl.program_id(0)
    keys = cache + places[:, None] * DIM + columns
    return tl.load(keys, inside, 0.0), tl.load(keys + KV_HEADS * DIM, inside, 0.0)


@triton.jit
def score(query, keys, scale, CAP: tl.constexpr):
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
    if CAP is not None:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
    return scores


@triton.jit
def normalize(peak, total, sums, sinks, heads):
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    return sums / total[:, None]


@triton.jit
def accumulate(peak, total, sums, scores, values):
    """One step of the online softmax. It leaves a query that sees none of these keys exactly as it was."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
    return new_peak, total * fade + tl.sum(weights, 1), sums


@triton.jit
def store_rows(array, places, rows, is_row, DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    columns = tl.arange(0, PADDED_DIM)[None, :]
    tl.store(array + places[:, None] * DIM + columns, rows, is_row[:, None] & (columns < DIM))


@triton.jit
def store_part(parts, part_weights, places, peak, total, sums, is_query, DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    store_rows(parts, places, sums, is_query, DIM, PADDED_DIM)
    tl.store(part_weights + 2 * places, peak, is_query)
    tl.store(part_weights + 2 * places + 1, total, is_query)
