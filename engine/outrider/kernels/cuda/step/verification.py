"""The coupled rule: follows each tree for as long as the target's own token is a child."""

import triton
import triton.language as tl

from outrider.kernels.cuda.step.batches import find_child, read_tree
from outrider.kernels.cuda.step.candidates import NO_KEY, from_keys
from outrider.kernels.cuda.step.constants import (
    FREE,
    INFINITY,
    KIND,
    LENGTH,
    MAX_LENGTH,
    MAX_NODES,
    NONE,
    PLACE,
    ROOT,
    SKIPPED,
    SPARE,
    TILE,
)
from outrider.kernels.cuda.step.jit import kernel
from outrider.kernels.cuda.step.requests import write_tokens


@triton.jit
def _predict(predictions, width, ints, field, lists, root_logit, num_pieces, PIECES: tl.constexpr):
    """The pointers are to one tree."""
    pieces = tl.arange(0, PIECES)[None, :]
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        is_spare = tl.load(ints + KIND * field + columns, columns < width, NONE) == SPARE
        places = tl.load(ints + PLACE * field + columns, is_spare, 0)
        own = lists + ((root_logit + places)[:, None] * num_pieces + pieces) * 2 + 1
        _values, ids = from_keys(tl.max(tl.load(own, (places > 0)[:, None] & (pieces < num_pieces), NO_KEY), 1))
        tl.store(predictions + columns, tl.where(places > 0, ids, 0), columns < width)


@kernel
def walk(
    state,
    stride,
    vocab_size,
    rows,
    origins,
    nodes,
    ends,
    max_nodes,
    directives,
    is_directed,
    lists,
    num_pieces,
    ints,
    capacity,
    width,
    counts,
    emitted,
    path,
    path_size,
    is_broken,
    predictions,
    PIECES: tl.constexpr,
):
    """A program for each request. `path` gets the row of logits of each emitted token, and then -1."""
    tree, depths, pieces = tl.program_id(0), tl.arange(0, MAX_NODES), tl.arange(0, PIECES)
    request = state + tl.load(rows + tree) * stride
    length, has_root = tl.load(request + LENGTH), tl.load(origins + 2 * tree + 1)
    root_logit = tl.load(origins + 2 * tree) + has_root - 1
    tokens, parents = read_tree(nodes, ends, max_nodes)
    most = tl.where(has_root != 0, tl.minimum(tl.load(request + MAX_LENGTH) - length, path_size), 0)

    drawn, logits = tl.zeros([MAX_NODES], tl.int64), tl.zeros([MAX_NODES], tl.int64)
    node, count, failed = tl.full([], ROOT, tl.int32), 0, 0
    while (count < most) & (node < MAX_NODES) & (failed == 0):
        logit = root_logit + node - ROOT
        directive = tl.load(directives + logit, is_directed != 0, FREE)
        keys = tl.load(
            lists + (logit * num_pieces + pieces) * 2, pieces < tl.where(directive >= FREE, num_pieces, 0), NO_KEY
        )
        value, token = from_keys(tl.max(keys))
        failed = ((directive >= FREE) & (tl.abs(value) == INFINITY)).to(tl.int32)
        token = tl.where(directive >= FREE, token, SKIPPED - 1 - directive)
        drawn, logits = tl.where(depths == count, token, drawn), tl.where(depths == count, logit, logits)
        count += (directive != SKIPPED).to(tl.int32)
        node = tl.where(directive == SKIPPED, MAX_NODES, find_child(tokens, parents, node, token))

    count = tl.where(failed != 0, 0, count)
    is_emitted, entries = depths < count, tree * path_size + depths
    tl.store(counts + tree, count)
    tl.store(is_broken + tree, failed)
    tl.store(emitted + entries, tl.where(is_emitted, drawn, 0), depths < path_size)
    tl.store(path + entries, tl.where(is_emitted, logits, -1), depths < path_size)
    write_tokens(request, vocab_size, length + depths, drawn, is_emitted)
    tl.debug_barrier()
    tl.store(request + LENGTH, length + count)
    field = tl.num_programs(0) * capacity
    _predict(predictions + tree * width, width, ints + tree * capacity, field, lists, root_logit, num_pieces, PIECES)
