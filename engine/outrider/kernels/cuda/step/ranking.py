"""Chooses the nodes of a forward pass among those of all requests, as kernels/host/ranking.py does.

Each tree lists its best nodes, one program finds the cutoff over all lists, and each tree places what reaches it.
`scratch` is [the cutoff, trees x list_size listed ranks, trees x width ranks, trees x width for merging]. A rank is
positive and unique, and is higher for a higher score and then for an earlier tree and column.
"""

import triton
import triton.language as tl

from outrider.kernels.cuda.step.candidates import to_keys
from outrider.kernels.cuda.step.constants import (
    DEPTH,
    FIXED,
    KIND,
    LENGTH,
    MAX_LENGTH,
    NODE_COLUMN,
    NODE_DEPTH,
    NODE_PARENT,
    NODE_TOKEN,
    NONE,
    PARENT,
    PATH,
    PLACE,
    PRIORITY,
    ROOT,
    SPARE,
    TILE,
    TOKEN,
)
from outrider.kernels.cuda.step.jit import kernel
from outrider.kernels.cuda.step.merging import merge

_HIGHEST = tl.constexpr(2**63 - 1)


@triton.jit
def _find_own(scratch, width, list_size):
    """Returns this tree's list and its ranks. A FIXED or SPARE node's rank is minus its kind."""
    tree, num_trees = tl.program_id(0), tl.num_programs(0)
    return scratch + 1 + tree * list_size, scratch + 1 + num_trees * list_size + tree * width


@triton.jit
def _find_room(rooms, ends, max_nodes):
    tree = tl.program_id(0)
    return tl.minimum(tl.load(rooms + tree), max_nodes) - tl.load(ends + tree)


@triton.jit
def _place(ints, sizes, capacity, width, nodes, starts, ends, max_nodes, rooms, scratch, list_size, cutoff):
    tree, num_trees = tl.program_id(0), tl.num_programs(0)
    own, field, node_field = ints + tree * capacity, num_trees * capacity, num_trees * max_nodes
    listed, ranks = _find_own(scratch, width, list_size)
    size, start, room = tl.load(sizes + tree).to(tl.int32), tl.load(ends + tree), _find_room(rooms, ends, max_nodes)
    most = tl.minimum(room, list_size)
    lowest = tl.maximum(tl.maximum(tl.load(listed + most - 1, most > 0, _HIGHEST), cutoff), 1)
    tally = tl.zeros([TILE], tl.int64)
    for first in range(0, size, TILE):
        columns = first + tl.arange(0, TILE)
        rank = tl.load(ranks + columns, columns < size, 0)
        tally += ((rank >= lowest) | (rank == -FIXED)).to(tl.int64)
    spare_room, end = room - tl.sum(tally), start
    for first in range(0, size, TILE):
        columns = first + tl.arange(0, TILE)
        rank = tl.load(ranks + columns, columns < size, 0)
        spares = (rank == -SPARE).to(tl.int64)
        is_chosen = (rank >= lowest) | (rank == -FIXED) | ((spares > 0) & (tl.cumsum(spares, 0) <= spare_room))
        places = end + tl.cumsum(is_chosen.to(tl.int64), 0)
        is_chosen &= places <= start + room
        spare_room, end = spare_room - tl.sum(spares), end + tl.sum(is_chosen.to(tl.int64))
        tl.store(own + PLACE * field + columns, places, is_chosen)
        tl.debug_barrier()
        parents = tl.load(own + PARENT * field + columns, is_chosen, ROOT)
        node = nodes + tree * max_nodes + places - 1
        tl.store(node + NODE_TOKEN * node_field, tl.load(own + TOKEN * field + columns, is_chosen, 0), is_chosen)
        tl.store(
            node + NODE_PARENT * node_field, tl.load(own + PLACE * field + parents, parents >= 0, 0) - 1, is_chosen
        )
        tl.store(node + NODE_DEPTH * node_field, tl.load(own + DEPTH * field + columns, is_chosen, 0), is_chosen)
        tl.store(node + NODE_COLUMN * node_field, columns, is_chosen)
    tl.debug_barrier()
    tl.store(starts + tree, start)
    tl.store(ends + tree, end)


@kernel
def rank_nodes(
    ints,
    sizes,
    capacity,
    width,
    nodes,
    starts,
    ends,
    max_nodes,
    rooms,
    scratch,
    list_size,
    floats,
    float_scratch,
    state,
    stride,
    min_depth,
    is_contested,
    FOR_TARGET: tl.constexpr,
):
    """A program for each tree. Unless the quota `is_contested`, it places the nodes too.

    For the target, `rooms` is followed by the greatest depths and the requests' rows.
    """
    tree, num_trees = tl.program_id(0), tl.num_programs(0)
    own_ints, own_floats, field = ints + tree * capacity, floats + tree * capacity, num_trees * capacity
    listed, ranks = _find_own(scratch, width, list_size)
    size = tl.load(sizes + tree).to(tl.int32)
    if FOR_TARGET:
        merge(own_ints, own_floats, field, size, ranks + num_trees * width, float_scratch + 2 * tree * width)
        request = state + tl.load(rooms + 2 * num_trees + tree) * stride
        # A forward pass emits one token beyond the nodes that it accepts.
        reachable = tl.load(request + MAX_LENGTH) - tl.load(request + LENGTH) - 1
        max_depth = tl.load(rooms + num_trees + tree)
    for first in range(0, size, TILE):
        columns = first + tl.arange(0, TILE)
        inside = columns < size
        kinds = tl.load(own_ints + KIND * field + columns, inside, NONE)
        depths = tl.load(own_ints + DEPTH * field + columns, inside, 0)
        if FOR_TARGET:
            scores = tl.where(kinds >= FIXED, 1.0, tl.load(own_floats + PATH * field + columns, inside, 0.0))
            is_open = (depths <= reachable) & ((depths <= max_depth) | (kinds == SPARE))
        else:
            scores = tl.load(own_floats + PRIORITY * field + columns, inside, 0.0)
            is_open = (tl.load(own_ints + PLACE * field + columns, inside, 0) == 0) & (depths >= min_depth)
        rank = tl.where(kinds >= FIXED, -kinds, to_keys(scores, tree * width + columns))
        tl.store(ranks + columns, tl.where(is_open & (scores > 0), rank, 0), inside)
    for first in range(0, list_size, TILE):
        entries = first + tl.arange(0, TILE)
        tl.store(listed + entries, 0, entries < list_size)
    tl.debug_barrier()

    most = tl.minimum(_find_room(rooms, ends, max_nodes), list_size)
    for first in range(0, tl.where(most > 0, size, 0), TILE):
        columns = first + tl.arange(0, TILE)
        rank, num_better = tl.load(ranks + columns, columns < size, 0), tl.zeros([TILE], tl.int32)
        for other_first in range(0, tl.where(tl.max(rank) > 0, size, 0), TILE):
            others = other_first + tl.arange(0, TILE)
            num_better += tl.sum((tl.load(ranks + others, others < size, 0)[None, :] > rank[:, None]).to(tl.int32), 1)
        tl.store(listed + num_better, rank, (rank > 0) & (num_better < most))
    tl.debug_barrier()
    if is_contested == 0:
        _place(ints, sizes, capacity, width, nodes, starts, ends, max_nodes, rooms, scratch, list_size, 0)


@kernel
def find_cutoff(scratch, num_listed, count, SIZE: tl.constexpr):
    """One program. Finds by bisection a rank that `count` of those listed reach, or that all do if there are fewer."""
    low, high = tl.full([], 1, tl.int64), tl.full([], _HIGHEST, tl.int64)
    pivot = low
    while low < high:
        tally, above = tl.zeros([SIZE], tl.int32), tl.full([SIZE], _HIGHEST, tl.int64)
        below, best = tl.zeros([SIZE], tl.int64), tl.zeros([SIZE], tl.int64)
        for first in range(0, num_listed, SIZE):
            entries = first + tl.arange(0, SIZE)
            ranks = tl.load(scratch + 1 + entries, entries < num_listed, 0)
            tally, best = tally + (ranks >= pivot).to(tl.int32), tl.maximum(best, ranks)
            above = tl.minimum(above, tl.where(ranks >= pivot, ranks, _HIGHEST))
            below = tl.maximum(below, tl.where(ranks >= pivot, 0, ranks))
        reached = tl.sum(tally)
        low = tl.where(reached >= count, tl.min(above), low)
        high = tl.where(reached > count, tl.minimum(high, tl.max(best)), tl.max(below))
        pivot = high - ((high - low) >> 1)
    tl.store(scratch, low)


@kernel
def place_nodes(ints, sizes, capacity, width, nodes, starts, ends, max_nodes, rooms, scratch, list_size):
    _place(ints, sizes, capacity, width, nodes, starts, ends, max_nodes, rooms, scratch, list_size, tl.load(scratch))
