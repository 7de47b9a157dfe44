"""Ranks each piece of each row of logits as `Sampler.draw` and `Sampler.propose` do."""

import triton.language as tl

from outrider.kernels.cuda.step.candidates import list_piece, to_keys
from outrider.kernels.cuda.step.constants import (
    FLAGS,
    FREE,
    INFINITY,
    NODE_COLUMN,
    ROOT,
    SAMPLES,
    SPARE,
    TEMPERATURE,
    TRUNCATES,
)
from outrider.kernels.cuda.step.jit import kernel
from outrider.kernels.cuda.step.requests import read_float
from outrider.kernels.cuda.step.scores import find_node, gumbel_noise, read_scores


@kernel
def rank_pieces(
    logits,
    logit_stride,
    width,
    vocabulary,
    is_mapped,
    state,
    stride,
    rows,
    origins,
    nodes,
    starts,
    ends,
    num_trees,
    max_nodes,
    shares_logits,
    directives,
    is_directed,
    floors,
    table,
    table_width,
    lists,
    size,
    IS_DRAFT: tl.constexpr,
    PIECE: tl.constexpr,
):
    """Fills `lists`, which is [logits, pieces, size + 1].

    For a draft, `table` is `Growth.widths`. For the target it is the trees' kinds, and a list is the best key and,
    for a SPARE node, the best of the plain logits.
    """
    logit, piece = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tree, node, depth = find_node(origins, nodes, starts, ends, num_trees, max_nodes, shares_logits)
    if tree < 0:
        return
    own_logits, own_nodes, field = logits + logit * logit_stride, nodes + tree * max_nodes, num_trees * max_nodes
    columns, place = piece * PIECE + tl.arange(0, PIECE), lists + (logit * tl.num_programs(1) + piece) * (size + 1)
    if IS_DRAFT:
        count = tl.load(table + tree * table_width + depth, depth < table_width, 0)
    else:
        count = 1
        column = tl.load(own_nodes + NODE_COLUMN * field + node, node != ROOT, 0)
        if tl.load(table + tree * table_width + column, node != ROOT, 0) == SPARE:
            plain = tl.load(own_logits + columns, columns < width, -INFINITY).to(tl.float32)
            tl.store(place + 1, tl.max(to_keys(tl.where(plain == plain, plain, INFINITY), columns)))
    directive = tl.load(directives + logit, is_directed != 0, FREE)
    if (count == 0) | (directive < FREE):
        return

    request = state + tl.load(rows + tree) * stride
    source = own_logits, width, vocabulary, is_mapped, request, own_nodes, field, node, depth, directives, directive
    scores, ids = read_scores(source, columns)
    flags = tl.load(request + FLAGS)
    if (flags & SAMPLES) != 0:
        floor = tl.load(floors + logit, (flags & (SAMPLES if IS_DRAFT else TRUNCATES)) != 0, -INFINITY)
        scores = tl.where(scores >= floor, scores, -INFINITY)
        if tl.max(scores) > -INFINITY:  # truncation leaves most pieces empty
            scores += read_float(request, TEMPERATURE) * gumbel_noise(request, depth, ids)
    if IS_DRAFT:
        list_piece(place, scores, ids, count, size)
    else:
        tl.store(place, tl.max(to_keys(scores, ids)))
