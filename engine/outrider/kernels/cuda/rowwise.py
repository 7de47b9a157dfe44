"""Triton kernels whose programs take one token each. Arithmetic is in fp32, whatever the tensors are stored in."""

import triton
import triton.language as tl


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
def gated_silu(gate_and_up, output, WIDTH: tl.constexpr, PIECE: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    inside = columns < WIDTH
    gate = tl.load(gate_and_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    value = tl.load(gate_and_up + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, gate * tl.sigmoid(gate) * value, inside)


@triton.jit
def rotate_and_store(
    qkv,
    cache,
    table,
    norm_weight,
    positions,
    slot_mapping,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    NORMS: tl.constexpr,
    ROTATES: tl.constexpr,
):
    """QK-norm and RoPE, each if its flag is set. Queries stay in place; keys and values go to the cache."""
    row = tl.program_id(0)
    heads, columns = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    places = heads * 2 * HALF + columns
    inside = (heads < HEADS + 2 * KV_HEADS) & (columns < HALF)
    is_query_or_key = inside & (heads < HEADS + KV_HEADS)
    source = qkv + row * (HEADS + 2 * KV_HEADS) * 2 * HALF + places
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if NORMS:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low = tl.where(is_query_or_key, low * scale * tl.load(norm_weight + places, is_query_or_key, 0.0), low)
        high = tl.where(
            is_query_or_key, high * scale * tl.load(norm_weight + places + HALF, is_query_or_key, 0.0), high
        )
    if ROTATES:
        angles = table + tl.load(positions + row) * 2 * HALF + columns
        cos = tl.where(is_query_or_key, tl.load(angles, columns < HALF, 0.0), 1.0)
        sin = tl.where(is_query_or_key, tl.load(angles + HALF, columns < HALF, 0.0), 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    tl.store(source, low, inside & (heads < HEADS))
    tl.store(source + HALF, high, inside & (heads < HEADS))
    slot = cache + (tl.load(slot_mapping + row) * 2 * KV_HEADS - HEADS) * 2 * HALF + places
    tl.store(slot, low, inside & (heads >= HEADS))
    tl.store(slot + HALF, high, inside & (heads >= HEADS))
