"""Paged attention under a tree mask, in Triton. batch_metadata.py describes the batch that it reads.

A program takes a tile of queries that share a KV head, and one split of their context. `combine` merges the splits.
"""

import triton
import triton.language as tl


# The alignment of these views varies with the batch size.
@triton.jit(do_not_specialize_on_alignment=["tiles", "positions", "entries", "ragged"])
def attend(
    qkv,
    cache,
    output,
    log_totals,
    tiles,
    positions,
    entries,
    ragged,
    scale,
    window,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
):
    tile, kv_head, split = tiles + tl.program_id(0) * TILE_FIELDS, tl.program_id(1), tl.program_id(2)
    num_queries = tl.load(tile)
    if num_queries > 0:
        end_slot, tree_start = tl.load(tile + 2), tl.load(tile + 3)
        blocks, nodes = ragged + tl.load(tile + 4), ragged + tl.load(tile + 5)
        is_query = tl.arange(0, QUERIES) < num_queries
        queries = tl.load(tile + 1) + tl.minimum(tl.arange(0, QUERIES), num_queries - 1)
        rows = queries // (HEADS // KV_HEADS)
        heads = kv_head * (HEADS // KV_HEADS) + queries % (HEADS // KV_HEADS)
        position, entry = tl.load(positions + rows), tl.load(entries + rows)
        columns = tl.arange(0, PADDED_DIM)[None, :]
        query = tl.load(qkv + (rows * (HEADS + 2 * KV_HEADS) + heads)[:, None] * DIM + columns, columns < DIM, 0.0)

        first_slot = tl.maximum(tl.min(position) - window + 1, 0)
        span = tl.cdiv(end_slot - first_slot, KEYS * SPLITS) * KEYS
        start = first_slot + split * span
        stop = tl.minimum(start + span, end_slot)
        peak = tl.full([QUERIES], -1e30, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        sums = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
        for first in range(start, stop, KEYS):
            slots = first + tl.arange(0, KEYS)
            is_slot = slots < stop
            is_node = is_slot & (slots >= tree_start)
            node = nodes + (slots - tree_start) * 3
            key_position = tl.where(is_node, tl.load(node, is_node, 0), slots)[None, :]
            is_ancestor = (tl.load(node + 1, is_node, 0)[None, :] <= entry[:, None]) & (
                entry[:, None] < tl.load(node + 2, is_node, 0)[None, :]
            )
            visible = tl.where(is_node[None, :], is_ancestor, is_slot[None, :] & (key_position <= position[:, None]))
            visible &= key_position > position[:, None] - window

            slot_mapping = tl.load(blocks + slots // BLOCK_SIZE, is_slot, 0) * BLOCK_SIZE + slots % BLOCK_SIZE
            keys = cache + (slot_mapping.to(tl.int64) * 2 * KV_HEADS + kv_head)[:, None] * DIM + columns
            inside = is_slot[:, None] & (columns < DIM)
            scores = tl.dot(query, tl.trans(tl.load(keys, inside, 0.0)), input_precision="ieee") * scale
            scores = tl.where(visible, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            values = tl.load(keys + KV_HEADS * DIM, inside, 0.0)
            sums = sums * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
            total = total * fade + tl.sum(weights, 1)
            peak = new_peak

        total = tl.maximum(total, 1e-30)  # a split may hold nothing that a query sees
        places = (rows * HEADS + heads) * SPLITS + split
        tl.store(output + places[:, None] * DIM + columns, sums / total[:, None], is_query[:, None] & (columns < DIM))
        if SPLITS > 1:
            tl.store(log_totals + places, peak + tl.log(total), is_query)


@triton.jit
def combine(parts, log_totals, output, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, SPLITS: tl.constexpr):
    query, columns = tl.program_id(0), tl.arange(0, PADDED_DIM)
    splits = query * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + splits)
    weights = tl.exp(logs - tl.max(logs))
    values = tl.load(parts + splits[:, None] * DIM + columns[None, :], columns[None, :] < DIM, 0.0)
    tl.store(output + query * DIM + columns, tl.sum(values * weights[:, None], 0) / tl.sum(weights), columns < DIM)
