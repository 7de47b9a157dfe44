"""The best tokens of a row of logits: each piece of the row lists its own, and the lists are merged.

A list is `[count keys, one more word]`. A key packs a value and a token id into an integer, so that the largest key
is the largest value and, among equals, the lowest id. Pieces have one size, so no sum depends on the batch.
"""

import triton
import triton.language as tl

from outrider.kernels.cuda.step.constants import INFINITY

NO_KEY = tl.constexpr(-0x7F800000 << 32)  # minus infinity, after every id


@triton.jit
def to_keys(values, ids):
    bits = values.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - ids).to(tl.int64)


@triton.jit
def from_keys(keys):
    ordered = (keys >> 32).to(tl.int32)
    size = tl.abs(ordered).to(tl.float32, bitcast=True)
    return tl.where(ordered < 0, -size, size), 0x7FFFFFFF - (keys & 0x7FFFFFFF)


@triton.jit
def weigh(values, top):
    """Returns exp(values - top), or 0 if `top` is not finite."""
    is_finite = tl.abs(top) < INFINITY
    return tl.exp(tl.where(is_finite, values, -INFINITY) - tl.where(is_finite, top, 0.0))


@triton.jit
def list_piece(place, values, ids, count, size):
    """Lists at least one key. The word at `size` is the sum of the piece's weights, relative to its best."""
    keys = to_keys(values, ids)
    best = tl.max(keys)
    top, _ = from_keys(best)
    tl.store(place, best)
    tl.store(place + size, tl.sum(weigh(values, top)).to(tl.int32, bitcast=True))
    for rank in range(1, count):
        best = tl.max(tl.where(keys < best, keys, NO_KEY))
        tl.store(place + rank, best)


@triton.jit
def sum_pieces(places, is_piece, size):
    """Takes [rows, pieces]. Returns each row's best value, and the sum of its weights relative to that."""
    tops, _ = from_keys(tl.load(places, is_piece, NO_KEY))
    sums = tl.load(places + size, is_piece, 0).to(tl.int32).to(tl.float32, bitcast=True)
    top = tl.max(tops, 1)
    return top, tl.maximum(tl.sum(sums * weigh(tops, top[:, None]), 1), 1.0)


@triton.jit
def take_next(places, is_piece, heads):
    """Returns each row's next value and id, and how far its lists have then been read."""
    keys = tl.load(places + heads, is_piece, NO_KEY)
    best = tl.max(keys, 1)
    values, ids = from_keys(best)
    return values, ids, heads + (keys == best[:, None]).to(tl.int32)
