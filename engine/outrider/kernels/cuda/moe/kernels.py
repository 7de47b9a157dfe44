"""The kernels of a mixture of experts. Pair `token * top_k + rank` is a token with its expert of that rank."""

import triton
import triton.language as tl

from outrider.kernels.cuda.quantized.dequantize import dequantize_tile


@triton.jit
def choose_experts(
    logits,
    scales,
    chosen,
    weights,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    RENORMALIZES: tl.constexpr,
):
    """Writes the expert and the weight of one token's pairs. `scales` may be None.

    A NaN counts as the highest logit. So even a padding row chooses real experts, and a NaN reaches the output.
    """
    token, experts, ranks = tl.program_id(0), tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_TOP_K)
    is_free = experts < EXPERTS
    values = tl.load(logits + token * EXPERTS + experts, is_free, -float("inf")).to(tl.float32)
    values = tl.where(values != values, float("inf"), values)
    best_experts, best_values = tl.full([PADDED_TOP_K], 0, tl.int32), tl.full([PADDED_TOP_K], -float("inf"), tl.float32)
    for rank in range(TOP_K):
        value = tl.max(tl.where(is_free, values, -float("inf")))
        expert = tl.min(tl.where(is_free & (values == value), experts, EXPERTS))
        is_free = is_free & (experts != expert)
        best_experts = tl.where(ranks == rank, expert, best_experts)
        best_values = tl.where(ranks == rank, value, best_values)
    peak = tl.max(best_values)
    shares = tl.exp(best_values - peak)
    if RENORMALIZES:
        shares /= tl.sum(shares)
    else:
        shares /= tl.sum(tl.exp(values - peak))
    if scales is not None:
        shares *= tl.load(scales + best_experts)
    tl.store(chosen + token * TOP_K + ranks, best_experts, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, shares, ranks < TOP_K)


@triton.jit(do_not_specialize=["num_pairs", "num_tokens"])
def group_pairs(chosen, pairs, counts, num_pairs, num_tokens, PIECE: tl.constexpr):
    """Lists one expert's pairs in its row of `pairs`, which is [experts, tokens], and counts them."""
    expert, count = tl.program_id(0), 0
    for first in range(0, num_pairs, PIECE):
        indices = first + tl.arange(0, PIECE)
        is_own = tl.load(chosen + indices, indices < num_pairs, -1) == expert
        tl.store(pairs + expert * num_tokens + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, indices, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["num_tokens", "num_members"])
def multiply_experts(
    x,
    matrices,
    high_bits,
    headers,
    input_order,
    bias,
    members,
    pairs,
    counts,
    output,
    num_tokens,
    num_members,
    in_features,
    out_features,
    num_tiles,
    first_column,
    output_width,
    PAIRS_PER_INPUT: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    TERMS: tl.constexpr,
    BITS: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
):
    """Multiplies each pair's input by its expert's matrix in an ExpertStack, which is dense if `headers` is None.

    Each member's pairs are cut into blocks of ROWS, and a program sums all the terms of one block, in order. An expert
    without pairs has no block, so its weights are not read.
    """
    indices, block = tl.arange(0, PADDED_MEMBERS), tl.program_id(1)
    is_member = indices < num_members
    num_blocks = (tl.load(counts + tl.load(members + indices, is_member, 0), is_member, 0) + ROWS - 1) // ROWS
    is_before = tl.cumsum(num_blocks, 0) <= block
    member = tl.sum(is_before.to(tl.int32))
    if member >= num_members:
        return
    expert = tl.load(members + member)
    places = (block - tl.sum(tl.where(is_before, num_blocks, 0))) * ROWS + tl.arange(0, ROWS)[None, :]
    is_row = places < tl.load(counts + expert)
    rows = tl.load(pairs + expert * num_tokens + places, is_row, 0).to(tl.int64)

    features = tl.program_id(0) * FEATURES + tl.arange(0, FEATURES)
    existing, first_feature = tl.minimum(features, out_features - 1), member.to(tl.int64) * out_features
    input_rows = x + rows // PAIRS_PER_INPUT * in_features
    sums = tl.full([FEATURES, ROWS], 0, tl.float32)
    for tile in range(num_tiles):
        terms = tile * TERMS + tl.arange(0, TERMS)
        if headers is None:
            matrix_rows = matrices + (first_feature + existing)[:, None] * in_features
            weights = tl.load(matrix_rows + terms[None, :], (terms < in_features)[None, :], 0.0)
        else:
            weights = dequantize_tile(
                matrices, high_bits, headers, member * num_tiles + tile, existing, out_features,
                BITS, EXPONENT_BITS, ZERO, GROUP_SIZE, SCALE_TYPE, HAS_OFFSETS,
            )  # fmt: skip
            weights = tl.reshape(weights.to(x.dtype.element_ty), [FEATURES, TERMS])
        if input_order is None:
            is_term = terms < in_features
        else:
            terms = tl.load(input_order + member * num_tiles * TERMS + terms)
            is_term = terms >= 0
        inputs = tl.load(input_rows + terms[:, None], is_row & is_term[:, None], 0.0)
        sums = tl.dot(weights, inputs, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + first_feature + existing).to(tl.float32)[:, None]
    columns = first_column + features[:, None]
    tl.store(output + rows * output_width + columns, sums, is_row & (features < out_features)[:, None])


@triton.jit
def add_experts(terms, weights, output, WIDTH: tl.constexpr, TOP_K: tl.constexpr, PIECE: tl.constexpr):
    """[pairs, WIDTH] -> [tokens, WIDTH], from a token's best expert to its worst."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    total = tl.full([PIECE], 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        total += tl.load(terms + pair * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32) * tl.load(weights + pair)
    tl.store(output + token * WIDTH + columns, total, columns < WIDTH)
