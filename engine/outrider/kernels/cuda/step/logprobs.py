"""The logprobs of the emitted tokens, and of their likeliest alternatives. Only the accepted path's rows are read."""

import triton.language as tl

from outrider.kernels.cuda.step.candidates import list_piece, sum_pieces, take_next
from outrider.kernels.cuda.step.constants import INFINITY
from outrider.kernels.cuda.step.jit import kernel


@kernel
def list_likeliest(
    logits, logit_stride, width, origins, num_trees, path, path_size, num_top, lists, size, PIECE: tl.constexpr
):
    """Fills `lists`, which is [logits, pieces, size + 1]. `path` has the row of logits of each emitted token, or -1."""
    logit, piece = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tree = tl.load(origins + 2 * (num_trees + logit))
    count = tl.load(num_top + tree, tree >= 0, -1)
    if count < 0:
        return
    is_emitted = tl.zeros([32], tl.int32)
    for first in range(0, path_size, 32):
        depths = first + tl.arange(0, 32)
        is_emitted |= (tl.load(path + tree * path_size + depths, depths < path_size, -1) == logit).to(tl.int32)
    if tl.max(is_emitted) > 0:
        columns = piece * PIECE + tl.arange(0, PIECE)
        values = tl.load(logits + logit * logit_stride + columns, columns < width, -INFINITY).to(tl.float32)
        place = lists + (logit * tl.num_programs(1) + piece) * (size + 1)
        list_piece(place, tl.where(values == values, values, -INFINITY), columns, tl.minimum(count, size), size)


@kernel
def write_logprobs(
    logits,
    logit_stride,
    path,
    path_size,
    num_top,
    lists,
    size,
    num_pieces,
    tokens,
    logprobs,
    top_ids,
    top_logprobs,
    max_top,
    DEPTHS: tl.constexpr,
    PIECES: tl.constexpr,
):
    """A program for each request and DEPTHS of its tokens. What is not wanted becomes 0."""
    tree, depths = tl.program_id(0), tl.program_id(1) * DEPTHS + tl.arange(0, DEPTHS)
    entries, inside, count = tree * path_size + depths, depths < path_size, tl.load(num_top + tree)
    own = tl.where(count >= 0, tl.load(path + entries, inside, -1), -1)
    is_wanted, pieces = own >= 0, tl.arange(0, PIECES)[None, :]
    places = lists + (own[:, None] * num_pieces + pieces) * (size + 1)
    is_piece = is_wanted[:, None] & (pieces < num_pieces)
    top, total = sum_pieces(places, is_piece, size)
    top, log_total = tl.where(is_wanted, top, 0.0), tl.log(total)
    emitted = tl.load(logits + own * logit_stride + tl.load(tokens + entries, inside, 0), is_wanted, 0.0)
    tl.store(logprobs + entries, emitted.to(tl.float32) - top - log_total, inside)
    heads = tl.zeros([DEPTHS, PIECES], tl.int32)
    for rank in range(max_top):
        is_listed = tl.where(rank < count, is_wanted, False)
        values, ids, heads = take_next(places, is_piece & is_listed[:, None], heads)
        tl.store(top_ids + entries * max_top + rank, tl.where(is_listed, ids, 0), inside)
        tl.store(top_logprobs + entries * max_top + rank, tl.where(is_listed, values - top - log_total, 0.0), inside)
