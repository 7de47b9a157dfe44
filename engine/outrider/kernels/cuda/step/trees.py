"""Re-roots and joins trees. `field` is always the distance between two fields of a TreeBatch or CachedTrees."""

import triton
import triton.language as tl

from outrider.kernels.cuda.step.constants import (
    CONFIDENCE,
    DEPTH,
    EXCESS,
    KEY,
    KIND,
    LENGTH,
    MARKS,
    NONE,
    NUM_FLOATS,
    NUM_INTS,
    PARENT,
    PATH,
    PLACE,
    PRIORITY,
    PROBABILITY,
    RIVAL,
    ROOT,
    TILE,
    TOKEN,
    TRUST,
)
from outrider.kernels.cuda.step.jit import kernel


@triton.jit
def hash_step(tokens, depths):
    """Returns what a node adds to its parent's key."""
    bits = tokens * 0x2545F4914F6CDD1D + depths * 0x5851F42D4C957F2D
    return (bits ^ (bits >> 29)) * 0x369DEA0F31A53F85


@triton.jit
def read_parent_keys(ints, field, columns, is_node):
    """`ints` is one tree's."""
    parents = tl.load(ints + PARENT * field + columns, is_node, ROOT)
    return tl.load(ints + KEY * field + parents, parents != ROOT, 0)


@triton.jit
def climb(parents, columns):
    """Returns the columns' parents. The root is its own, and no input can make a circle."""
    above = tl.load(parents + columns, columns > ROOT, ROOT)
    return tl.where(above < columns, above, ROOT)


@triton.jit
def _read_floats(places, mask):
    return tl.load(places, mask, 0).to(tl.float64, bitcast=True).to(tl.float32)


@kernel
def reroot(state, stride, vocab_size, offered, width, max_depth, ints, floats, sizes, capacity):
    """A program for each tile of each tree. `offered` is the arrays of an OfferedTrees, end to end."""
    tree, num_trees = tl.program_id(0), tl.num_programs(0)
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)
    request = state + tl.load(offered + num_trees + tree) * stride
    num_known = tl.load(offered + 2 * num_trees + tree)
    lag = tl.load(request + LENGTH) - num_known
    own, part = offered + 3 * num_trees + tree * width, num_trees * width
    tokens, parents, probabilities = own + part, own + 2 * part, own + 4 * part
    kinds = tl.load(own + columns, columns < width, NONE)

    depths, above = tl.zeros([TILE], tl.int64) - lag, tl.where(kinds != NONE, columns, ROOT)
    while tl.max(above) > ROOT:
        depths += (above > ROOT).to(tl.int64)
        above = climb(parents, above)
    is_kept = (kinds != NONE) & (depths > 0) & (depths <= max_depth)
    keys, paths = tl.zeros([TILE], tl.int64), tl.full([TILE], 1.0, tl.float32)
    levels, above = depths, tl.where(is_kept, columns, ROOT)
    while tl.max(above) > ROOT:
        token = tl.load(tokens + above, above > ROOT, 0)
        is_below, is_past = (above > ROOT) & (levels > 0), (above > ROOT) & (levels <= 0)
        keys += tl.where(is_below, hash_step(token, levels), 0)
        paths *= tl.where(is_below, _read_floats(probabilities + above, is_below), 1.0)
        emitted = tl.load(request + MARKS + vocab_size + num_known + lag + levels - 1, is_past, 0)
        is_kept &= ~is_past | (token == emitted)
        levels, above = levels - 1, climb(parents, above)

    field, inside = num_trees * capacity, columns < capacity
    new_ints, new_floats = ints + tree * capacity + columns, floats + tree * capacity + columns
    tl.store(new_ints + KIND * field, tl.where(is_kept, kinds, NONE), inside)
    tl.store(new_ints + TOKEN * field, tl.load(tokens + columns, is_kept, 0), inside)
    tl.store(new_ints + PARENT * field, climb(parents, tl.where(is_kept & (depths > 1), columns, ROOT)), inside)
    tl.store(new_ints + DEPTH * field, tl.where(is_kept, depths, 0), inside)
    tl.store(new_ints + KEY * field, tl.where(is_kept, keys, 0), inside)
    tl.store(new_ints + PLACE * field, 0, inside)
    tl.store(new_floats + CONFIDENCE * field, _read_floats(own + 3 * part + columns, is_kept), inside)
    tl.store(new_floats + PROBABILITY * field, _read_floats(probabilities + columns, is_kept), inside)
    tl.store(new_floats + PATH * field, tl.where(is_kept, paths, 0.0), inside)
    tl.store(new_floats + PRIORITY * field, tl.where(is_kept, paths, 0.0), inside)
    tl.store(new_floats + TRUST * field, _read_floats(own + 5 * part + columns, is_kept), inside)
    tl.store(new_floats + RIVAL * field, 0.0, inside)
    tl.store(new_floats + EXCESS * field, 0.0, inside)
    tl.store(sizes + tree, width, tl.program_id(1) == 0)


@kernel
def join(
    indices, ints, floats, num_trees, capacity, width, to_ints, to_floats, sizes, first, total, ROWS: tl.constexpr
):
    """Copies a part to the columns from `first` on. A program for each tile of each request, with a tree or without."""
    index, trees = tl.program_id(0), tl.arange(0, ROWS)
    tree = tl.max(tl.where(tl.load(indices + trees, trees < num_trees, -1) == index, trees, -1))
    fields, columns = tl.arange(0, 8)[:, None], tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sources = (fields * num_trees + tree) * capacity + columns
    destinations = (fields * tl.num_programs(0) + index) * total + first + columns
    inside, is_copied = columns < width, columns < tl.where(tree >= 0, width, 0)
    values = tl.load(ints + sources, is_copied & (fields < PLACE), 0)
    values += tl.where((fields == PARENT) & (values != ROOT), first, 0)
    tl.store(to_ints + destinations, values, inside & (fields < NUM_INTS))
    is_float = fields < NUM_FLOATS
    tl.store(to_floats + destinations, tl.load(floats + sources, is_copied & is_float, 0.0), inside & is_float)
    tl.store(sizes + index, total, tl.program_id(1) == 0)
