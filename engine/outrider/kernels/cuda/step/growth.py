"""Appends a draft pass's proposals to the trees, as kernels/host/growth.py does.

A proposal is the bits of its confidence above its token id, or -1. Each row of logits has `size` of them, best first.
"""

import triton
import triton.language as tl

from outrider.kernels.cuda.step.candidates import sum_pieces, take_next, weigh
from outrider.kernels.cuda.step.constants import (
    CLOSING_POWER,
    CONFIDENCE,
    DEPTH,
    DRAFT_RANGE,
    ENDS_REPLY,
    FIXED,
    FLAGS,
    FREE,
    INFINITY,
    KEY,
    KIND,
    LOOKED_UP,
    MARKS,
    NODE_COLUMN,
    NODE_DEPTH,
    NONE,
    PARENT,
    PATH,
    PRIORITY,
    PROBABILITY,
    ROOT,
    SAMPLES,
    TILE,
    TOKEN,
)
from outrider.kernels.cuda.step.jit import kernel
from outrider.kernels.cuda.step.trees import hash_step, read_parent_keys

_PARENTS = tl.constexpr(16)  # at a time


@triton.jit
def _propose(proposals, lists, size, num_pieces, logits, is_row, counts, is_greedy, PIECES: tl.constexpr):
    """Merges the pieces' lists of some rows of logits."""
    pieces = tl.arange(0, PIECES)[None, :]
    places = lists + (logits[:, None] * num_pieces + pieces) * (size + 1)
    is_piece = (is_row & (counts > 0))[:, None] & (pieces < num_pieces)
    top, total = sum_pieces(places, is_piece, size)
    floor = tl.where(is_greedy, top - DRAFT_RANGE, -INFINITY)
    heads = tl.zeros([_PARENTS, PIECES], tl.int32)
    for rank in range(size):
        values, ids, heads = take_next(places, is_piece & (rank < counts[:, None]), heads)
        confidences = (weigh(values, top) / total).to(tl.int32, bitcast=True).to(tl.int64)
        is_child = (values > floor) & (top < INFINITY)
        tl.store(proposals + logits * size + rank, tl.where(is_child, (confidences << 32) | ids, -1), is_row)


@triton.jit
def _find_openness(ints, floats, field, width, keys):
    """Returns the chance that a model can add to the looked-up children that an offered tree has for these keys."""
    covered = tl.zeros([TILE], tl.float32)
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        is_node = tl.load(ints + KIND * field + columns, columns < width, NONE) == LOOKED_UP
        is_child = read_parent_keys(ints, field, columns, is_node)[None, :] == keys[:, None]
        probabilities = tl.load(floats + PROBABILITY * field + columns, is_node, 0.0)
        covered += tl.sum(tl.where(is_child, probabilities[None, :], 0.0), 1)
    return 1 - tl.exp(tl.log(tl.minimum(tl.maximum(covered, 0.01), 1.0)) * CLOSING_POWER)


@kernel
def append_children(
    state,
    stride,
    rows,
    origins,
    nodes,
    starts,
    ends,
    max_nodes,
    shares_logits,
    directives,
    is_directed,
    lists,
    size,
    num_pieces,
    proposals,
    kinds,
    widths,
    num_depths,
    calibration,
    edges,
    num_bins,
    min_path_probability,
    indices,
    ints,
    floats,
    sizes,
    capacity,
    offered_ints,
    offered_floats,
    offered_field,
    offered_width,
    PIECES: tl.constexpr,
    BINS: tl.constexpr,
):
    """A program for each tree. The host has written the proposals of the rows that it skips."""
    tree, num_trees = tl.program_id(0), tl.num_programs(0)
    request, own_widths = state + tl.load(rows + tree) * stride, widths + tree * num_depths
    own_nodes, node_field = nodes + tree * max_nodes, num_trees * max_nodes
    first_logit, has_root = tl.load(origins + 2 * tree), tl.load(origins + 2 * tree + 1)
    num_roots, start = tl.where(shares_logits != 0, 0, has_root), tl.load(starts + tree)
    num_parents = (num_roots + tl.load(ends + tree) - start) * tl.where(shares_logits != 0, has_root, 1)
    num_logits = tl.where(shares_logits != 0, tl.minimum(num_parents, 1), num_parents)
    is_greedy = (tl.load(request + FLAGS) & SAMPLES) == 0
    for first in range(0, num_logits, _PARENTS):
        steps = first + tl.arange(0, _PARENTS)
        is_row = steps < num_logits
        levels = tl.load(
            own_nodes + NODE_DEPTH * node_field + start + steps - num_roots, is_row & (steps >= num_roots), 0
        )
        counts = tl.load(own_widths + levels, is_row & (levels < num_depths), 0)
        is_row &= tl.load(directives + first_logit + steps, steps < num_logits * is_directed, FREE) >= FREE
        _propose(proposals, lists, size, num_pieces, first_logit + steps, is_row, counts, is_greedy, PIECES)
    tl.debug_barrier()

    own_ints, own_floats, field = ints + tree * capacity, floats + tree * capacity, num_trees * capacity
    kind, old_size, offset = tl.load(kinds + tree), tl.load(sizes + tree), tl.load(indices + tree) * offered_width
    bins, new_size = tl.arange(0, BINS), old_size
    bin_edges = tl.load(edges + bins, bins < num_bins - 1, INFINITY)
    for first in range(0, num_parents * size, TILE):
        entries = first + tl.arange(0, TILE)
        owners, ranks = entries // size, entries % size
        logits = first_logit + tl.where(shares_logits != 0, 0, owners)
        proposal = tl.load(proposals + logits * size + ranks, owners < num_parents, -1)
        is_child, tokens = proposal >= 0, proposal & 0x7FFFFFFF
        confidences = (tl.maximum(proposal, 0) >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        is_deep = is_child & (owners >= num_roots)
        parents = tl.load(own_nodes + NODE_COLUMN * node_field + start + owners - num_roots, is_deep, ROOT)
        depths = tl.load(own_ints + DEPTH * field + parents, is_deep, 0) + 1
        keys = tl.load(own_ints + KEY * field + parents, is_deep, 0) + hash_step(tokens, depths)
        own_bins = tl.sum((bin_edges[None, :] <= confidences[:, None]).to(tl.int32), 1)
        probabilities = tl.load(calibration + tree * num_bins + own_bins).to(tl.float32)
        paths = probabilities * tl.load(own_floats + PATH * field + parents, is_deep, 1.0)

        copies = tl.zeros([TILE], tl.int32)
        for other_first in range(0, old_size, TILE):
            others = other_first + tl.arange(0, TILE)
            other_keys = tl.load(own_ints + KEY * field + others, others < old_size, 0)
            copies += tl.sum((other_keys[None, :] == keys[:, None]).to(tl.int32), 1)
        is_likely = paths >= min_path_probability
        goes_on = (tl.load(request + MARKS + tokens, is_child, 0) & ENDS_REPLY) == 0
        openness = _find_openness(offered_ints + offset, offered_floats + offset, offered_field, offered_width, keys)
        priorities = tl.where(kind == FIXED, 1.0, tl.where(is_likely & goes_on, paths * openness, 0.0))
        priorities = tl.where(tl.load(own_widths + depths, depths < num_depths, 0) > 0, priorities, 0.0)

        is_kept = is_child & tl.where(kind == FIXED, True, (copies == 0) & (is_likely | ~is_deep | (ranks == 0)))
        columns = new_size + tl.cumsum(is_kept.to(tl.int64), 0) - 1
        is_kept &= columns < capacity
        new_size += tl.sum(is_kept.to(tl.int64))
        tl.store(own_ints + KIND * field + columns, kind, is_kept)
        tl.store(own_ints + TOKEN * field + columns, tokens, is_kept)
        tl.store(own_ints + PARENT * field + columns, parents, is_kept)
        tl.store(own_ints + DEPTH * field + columns, depths, is_kept)
        tl.store(own_ints + KEY * field + columns, keys, is_kept)
        tl.store(own_floats + CONFIDENCE * field + columns, confidences, is_kept)
        tl.store(own_floats + PROBABILITY * field + columns, probabilities, is_kept)
        tl.store(own_floats + PATH * field + columns, paths, is_kept)
        tl.store(own_floats + PRIORITY * field + columns, priorities, is_kept)
    tl.debug_barrier()
    tl.store(sizes + tree, new_size)
