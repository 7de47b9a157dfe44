"""Triton kernels whose programs take one token each. Arithmetic is in fp32, whatever the tensors are stored in."""

import triton
import triton.language as tl

from outrider.kernels.cuda.moves import find_page_slots


@triton.jit
def add_and_norm(
    residual, update, total, weight, output, epsilon, WIDTH: tl.constexpr, PADDED: tl.constexpr, ADDS: tl.constexpr
):
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    places = tl.program_id(0) * WIDTH + columns
    values = tl.load(residual + places, inside, 0.0)
    if ADDS:
        values += tl.load(update + places, inside, 0.0).to(tl.float32)
        tl.store(total + places, values, inside)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(output + places, values * scale * tl.load(weight + columns, inside), inside)


@triton.jit
def activate(gate, up, SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr):
    """Takes the fields of an Activation. A NaN passes through the limits, so that it reaches the logits."""
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate * tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate)) * (up + OFFSET)


@triton.jit
def gated(
    gate_and_up,
    output,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    inside = columns < WIDTH
    gate = tl.load(gate_and_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_and_up + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, activate(gate, up, SLOPE, CUBIC, LIMIT, OFFSET), inside)


@triton.jit
def rotate_and_store(
    qkv,
    cache,
    pages,
    table,
    norm_weight,
    query_factors,
    positions,
    slot_mapping,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    NORMED_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED_PAIRS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    """Applies any norms, RoPE and factors. Queries stay in place; keys and values go to the cache."""
    row, position = tl.program_id(0), tl.load(positions + tl.program_id(0))
    heads, pairs = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    # The dimensions that do not rotate are paired up too, so that two tiles cover a head.
    lows, highs = heads * 2 * HALF + pairs, heads * 2 * HALF + pairs + HALF
    if ROTATED_PAIRS > 0 and ROTATED_PAIRS < HALF:
        lows += tl.where(pairs < ROTATED_PAIRS, 0, ROTATED_PAIRS)
        highs -= tl.where(pairs < ROTATED_PAIRS, HALF - ROTATED_PAIRS, 0)
    inside = (heads < HEADS + 2 * KV_HEADS) & (pairs < HALF)
    source = qkv + row * (HEADS + 2 * KV_HEADS) * 2 * HALF
    low = tl.load(source + lows, inside, 0.0).to(tl.float32)
    high = tl.load(source + highs, inside, 0.0).to(tl.float32)
    if NORMED_HEADS > 0:
        is_normed = inside & (heads < NORMED_HEADS)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low = tl.where(is_normed, low * scale * tl.load(norm_weight + lows, is_normed, 0.0), low)
        high = tl.where(is_normed, high * scale * tl.load(norm_weight + highs, is_normed, 0.0), high)
    if ROTATED_PAIRS > 0:
        angles, is_query_or_key = table + position * 2 * ROTATED_PAIRS + pairs, heads < HEADS + KV_HEADS
        cos = tl.where(is_query_or_key, tl.load(angles, pairs < ROTATED_PAIRS, 1.0), 1.0)
        sin = tl.where(is_query_or_key, tl.load(angles + ROTATED_PAIRS, pairs < ROTATED_PAIRS, 0.0), 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    if query_factors is not None:
        factor = tl.where(heads < HEADS, tl.load(query_factors + position), 1.0)
        low, high = low * factor, high * factor

    tl.store(source + lows, low, inside & (heads < HEADS))
    tl.store(source + highs, high, inside & (heads < HEADS))
    place = tl.load(slot_mapping + row)
    if pages is not None:
        place = find_page_slots(pages, place)
    slot = cache + (place * 2 * KV_HEADS - HEADS) * 2 * HALF
    tl.store(slot + lows, low, inside & (heads >= HEADS))
    tl.store(slot + highs, high, inside & (heads >= HEADS))
