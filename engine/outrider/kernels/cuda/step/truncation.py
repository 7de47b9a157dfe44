"""Top-k, top-p and min-p, as the lowest score that they leave in a row. It is found by bisection, with no sort.

A first pass keeps the best score in each of some thousands of lanes. These nearly always include every token that
matters, so most of the search runs in registers, and the row is read again only when they cannot decide.
"""

import triton
import triton.language as tl

from outrider.kernels.cuda.step.constants import (
    DRAFT_RANGE,
    FLAGS,
    FREE,
    INFINITY,
    LOG_MIN_P,
    SAMPLES,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    TRUNCATES,
)
from outrider.kernels.cuda.step.jit import kernel
from outrider.kernels.cuda.step.requests import read_float
from outrider.kernels.cuda.step.scores import find_node, read_scores


@triton.jit
def _split(scores, pivot, top, scale):
    """Returns the weights from the pivot up, the scores from it up, and those below it. A scale of 0 counts tokens."""
    is_above = scores >= pivot
    weights = tl.where(is_above, tl.exp((tl.maximum(scores, pivot) - top) * scale), 0.0)
    return weights, tl.where(is_above, scores, INFINITY), tl.where(is_above, -INFINITY, scores)


@triton.jit
def _probe(source, width, lanes, rest, pivot, top, scale, goal, LANES: tl.constexpr):
    """Returns the weight from the pivot up, or at least `goal` of it, and the nearest scores on either side."""
    weights, above, below = _split(lanes, pivot, top, scale)
    weight, lowest, highest = tl.sum(weights), tl.min(above), tl.maximum(tl.max(below), rest)
    if (weight < goal) & (pivot <= rest):
        weights = tl.zeros([LANES], tl.float32)
        for first in range(0, width, LANES):
            scores, _ids = read_scores(source, first + tl.arange(0, LANES))
            more, higher, lower = _split(scores, pivot, top, scale)
            weights, above, below = weights + more, tl.minimum(above, higher), tl.maximum(below, lower)
        weight, lowest, highest = tl.sum(weights), tl.min(above), tl.max(below)
    return weight, lowest, highest


@triton.jit
def _search(source, width, lanes, rest, low, top, scale, goal, LANES: tl.constexpr):
    """Returns the highest score from which up the weight reaches the goal, or `low` if that is higher."""
    high = top
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        weight, lowest, highest = _probe(source, width, lanes, rest, pivot, top, scale, goal, LANES)
        low, high = tl.where(weight >= goal, lowest, low), tl.where(weight >= goal, high, highest)
    return low


@kernel
def find_floors(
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
    is_draft,
    LANES: tl.constexpr,
):
    """A program for each row of logits. A draft's floor is at most DRAFT_RANGE below its best, after temperature."""
    logit = tl.program_id(0).to(tl.int64)
    tree, node, depth = find_node(origins, nodes, starts, ends, num_trees, max_nodes, shares_logits)
    if tree < 0:
        return
    request = state + tl.load(rows + tree) * stride
    directive = tl.load(directives + logit, is_directed != 0, FREE)
    if ((tl.load(request + FLAGS) & tl.where(is_draft != 0, SAMPLES, TRUNCATES)) == 0) | (directive < FREE):
        return
    own_logits, own_nodes, field = logits + logit * logit_stride, nodes + tree * max_nodes, num_trees * max_nodes
    source = own_logits, width, vocabulary, is_mapped, request, own_nodes, field, node, depth, directives, directive

    lanes, others = tl.full([LANES], -INFINITY, tl.float32), tl.full([LANES], -INFINITY, tl.float32)
    least = tl.full([LANES], INFINITY, tl.float32)
    for first in range(0, width, LANES):
        scores, _ids = read_scores(source, first + tl.arange(0, LANES))
        lanes, others = tl.maximum(lanes, scores), tl.maximum(others, tl.minimum(lanes, scores))
        least = tl.minimum(least, tl.where(scores > -INFINITY, scores, INFINITY))
    top, rest, floor = tl.max(lanes), tl.max(others), tl.min(least)  # no score outside the lanes is above `rest`

    if tl.abs(top) < INFINITY:
        temperature = read_float(request, TEMPERATURE)
        top_k, top_p = tl.load(request + TOP_K).to(tl.float32), read_float(request, TOP_P)
        if top_k > 0:
            floor = _search(source, width, lanes, rest, floor, top, 0.0, top_k, LANES)
        reach = tl.maximum(read_float(request, LOG_MIN_P), tl.where(is_draft != 0, 1e-4 - DRAFT_RANGE, -INFINITY))
        kth, floor = floor, tl.maximum(floor, top + temperature * reach)
        if top_p < 1:
            total, _lowest, _highest = _probe(source, width, lanes, rest, kth, top, 1 / temperature, INFINITY, LANES)
            floor = _search(source, width, lanes, rest, floor, top, 1 / temperature, top_p * total, LANES)
    tl.store(floors + logit, tl.minimum(floor, top))
