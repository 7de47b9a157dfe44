"""Merges a joined tree's equal nodes, as `merge` in kernels/host/trees.py does. The pointers are to one tree."""

import triton
import triton.language as tl

from outrider.kernels.cuda.step.constants import (
    EXCESS,
    KEY,
    KIND,
    LOOKED_UP,
    MODELLED,
    NONE,
    PARENT,
    PATH,
    PROBABILITY,
    RIVAL,
    ROOT,
    TILE,
    TRUST,
)
from outrider.kernels.cuda.step.trees import climb, read_parent_keys


@triton.jit
def _read_nodes(ints, floats, field, columns, width):
    kinds = tl.load(ints + KIND * field + columns, columns < width, NONE)
    is_node = tl.load(floats + PATH * field + columns, (kinds == LOOKED_UP) | (kinds == MODELLED), 0.0) > 0
    keys = tl.load(ints + KEY * field + columns, is_node, 0)
    own = tl.load(floats + PROBABILITY * field + columns, is_node, 0.0)
    return is_node, kinds == MODELLED, keys, read_parent_keys(ints, field, columns, is_node), own


@triton.jit
def _judge(ints, floats, field, width, firsts, claims):
    """For each node, notes the column that stands for it, or -1, and the probability that it claims."""
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        is_node, is_modelled, keys, families, own = _read_nodes(ints, floats, field, columns, width)
        first, modelled, rival = columns, tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
        for other_start in range(0, tl.max(is_node.to(tl.int32)) * width, TILE):
            others = other_start + tl.arange(0, TILE)
            is_other, by_model, other_keys, other_families, theirs = _read_nodes(ints, floats, field, others, width)
            is_equal = is_other[None, :] & (other_keys[None, :] == keys[:, None])
            given = tl.where(by_model, theirs, 0.0)[None, :]
            first = tl.minimum(first, tl.min(tl.where(is_equal, others[None, :], width), 1))
            modelled = tl.maximum(modelled, tl.max(tl.where(is_equal, given, 0.0), 1))
            rival += tl.sum(tl.where(other_families[None, :] == families[:, None], given, 0.0), 1)
        rival = tl.minimum(rival, 1.0)
        disputed = own * (1 - rival) / tl.maximum(1 - own * rival, 1e-12)
        excess = tl.maximum(tl.where(modelled > 0, own - modelled, disputed), 0.0)
        is_judged = is_node & ~is_modelled & (rival > 0)
        tl.store(floats + RIVAL * field + columns, tl.where(is_judged, modelled, 0.0), is_node)
        tl.store(floats + EXCESS * field + columns, tl.where(is_judged, excess, 0.0), is_node)
        claim = tl.where(is_judged, modelled + excess * tl.load(floats + TRUST * field + columns, is_node, 0.0), own)
        tl.store(firsts + columns, tl.where(is_node, first, -1), columns < width)
        tl.store(claims + columns, tl.minimum(claim, 1.0), columns < width)  # or a child could outrank its parent


@triton.jit
def merge(ints, floats, field, width, firsts, claims):
    """`firsts` is room for `width` integers, and `claims` for twice as many floats."""
    merged, parents = claims + width, ints + PARENT * field
    _judge(ints, floats, field, width, firsts, claims)
    tl.debug_barrier()
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        is_node, best = tl.load(firsts + columns, columns < width, -1) >= 0, tl.zeros([TILE], tl.float32)
        for other_start in range(start, tl.max(is_node.to(tl.int32)) * width, TILE):
            others = other_start + tl.arange(0, TILE)
            is_equal = tl.load(firsts + others, others < width, -1)[None, :] == columns[:, None]
            theirs = tl.load(claims + others, others < width, 0.0)[None, :]
            best = tl.maximum(best, tl.max(tl.where(is_equal, theirs, 0.0), 1))
        tl.store(merged + columns, best, columns < width)
        above = tl.load(parents + columns, is_node, ROOT)
        above = tl.load(firsts + above, above != ROOT, ROOT)
        tl.debug_barrier()
        tl.store(parents + columns, above, is_node)
    tl.debug_barrier()
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        is_node = tl.load(firsts + columns, columns < width, -1) >= 0
        paths, ancestors = tl.full([TILE], 1.0, tl.float32), tl.where(is_node, columns, ROOT).to(tl.int64)
        while tl.max(ancestors) > ROOT:  # upwards, so that rounding cannot lift a child above its parent
            paths *= tl.load(merged + ancestors, ancestors > ROOT, 1.0)
            ancestors = climb(parents, ancestors)
        tl.store(floats + PATH * field + columns, paths, is_node)
    tl.debug_barrier()
