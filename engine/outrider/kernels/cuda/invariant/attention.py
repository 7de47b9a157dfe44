"""Attention that gives a token the same bits whether it is prefilled, decoded or a node of a tree.

Tiles of keys and splits begin at fixed positions, and a key's column in its tile follows its position, not its slot.
Splits are merged one at a time, in order: here if one program takes them all, and otherwise by `combine`.
"""

import triton
import triton.language as tl

from outrider.kernels.cuda.attention import (
    NO_PEAK,
    accumulate,
    load_keys,
    load_queries,
    load_task,
    normalize,
    score,
    store_part,
    store_rows,
)
from outrider.kernels.cuda.planning import TASK_FIELDS


@triton.jit(do_not_specialize=["window", "max_nodes"])
def attend_by_position(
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
    SPLIT_SIZE: tl.constexpr,
):
    task = tasks + tl.program_id(1) * TASK_FIELDS
    if tl.load(task) > 0:
        num_tokens, first_token, _, tree_start, blocks, split, num_splits, first_part = load_task(task)
        steps, heads, query = load_queries(
            qkv, first_token, num_tokens, HEADS, KV_HEADS, NEW_KV_HEADS, DIM, PADDED_DIM, QUERIES
        )
        position = tl.load(positions + first_token + steps).to(tl.int32)
        first_read = tl.maximum(tl.min(position) - window + 1, 0)  # the blocks before its own may have lost their pages
        begin, end = first_read // KEYS * KEYS, tl.max(position) + 1
        # From this tile of keys on, the tokens differ in their keys, so they take turns.
        first_own_tile = tl.where(end > tree_start, tree_start // KEYS, (end + KEYS - 1) // KEYS)

        peak = tl.full([QUERIES], NO_PEAK, tl.float32)
        total = tl.full([QUERIES], 0, tl.float32)
        sums = tl.full([QUERIES, PADDED_DIM], 0, tl.float32)
        first_split = tl.where(num_splits == 1, begin // SPLIT_SIZE, split)
        for index in range(first_split, tl.where(num_splits == 1, (end - 1) // SPLIT_SIZE, split) + 1):
            first_tile = tl.maximum(index * SPLIT_SIZE, begin) // KEYS
            num_tiles = tl.maximum((tl.minimum((index + 1) * SPLIT_SIZE, end) + KEYS - 1) // KEYS - first_tile, 0)
            num_shared = tl.minimum(tl.maximum(first_own_tile - first_tile, 0), num_tiles)
            part_peak = tl.full([QUERIES], NO_PEAK, tl.float32)
            part_total = tl.full([QUERIES], 0, tl.float32)
            part_sums = tl.full([QUERIES, PADDED_DIM], 0, tl.float32)
            # One loop takes both kinds of tile, because the compiler might order the sums of two loops differently.
            for turn in range(num_shared + (num_tiles - num_shared) * num_tokens):
                is_shared, own_turn = turn < num_shared, tl.maximum(turn - num_shared, 0)
                step = own_turn % num_tokens
                tile = first_tile + tl.minimum(turn, num_shared) + own_turn // num_tokens
                key_positions = tile * KEYS + tl.arange(0, KEYS)
                last = tl.where(is_shared, end - 1, tl.load(positions + first_token + step).to(tl.int32))
                is_node = (tree_start <= key_positions) & (key_positions <= last)
                path = paths + (first_token + step) * max_nodes
                slots = tl.where(is_node, tl.load(path + (key_positions - tree_start), is_node, 0), key_positions)
                is_read = (first_read <= key_positions) & (key_positions <= last)
                keys, values = load_keys(cache, pages, blocks, slots, is_read, KV_HEADS, DIM, PADDED_DIM)

                distances = position[:, None] - key_positions[None, :]
                visible = (distances >= 0) & (distances < window) & (is_shared | (steps == step))[:, None]
                scores = tl.where(visible, score(query, keys, scale, CAP), -float("inf"))
                part_peak, part_total, part_sums = accumulate(part_peak, part_total, part_sums, scores, values)

            new_peak = tl.maximum(peak, part_peak)
            weight, fade = tl.exp2(part_peak - new_peak), tl.exp2(peak - new_peak)
            sums = sums * fade[:, None] + part_sums * weight[:, None]
            total = total * fade + part_total * weight
            peak = new_peak

        is_query = tl.arange(0, QUERIES) < num_tokens * (HEADS // KV_HEADS)
        if num_splits == 1:
            store_rows(
                output,
                (first_token + steps) * HEADS + heads,
                normalize(peak, total, sums, sinks, heads),
                is_query,
                DIM,
                PADDED_DIM,
            )
        else:
            places = (first_part + steps * num_splits + split) * HEADS + heads
            store_part(parts, part_weights, places, peak, total, sums, is_query, DIM, PADDED_DIM)
