"""Kernels on quantized matrices. Sizes are not compiled in, so a model's matrices of one format share their code."""

import triton
import triton.language as tl

from outrider.kernels.cuda.quantized.dequantize import TILE, dequantize_tile


@triton.jit(do_not_specialize=["num_rows", "split_tiles"])
def multiply_quantized(
    x,
    codes,
    high_bits,
    headers,
    bias,
    output,
    num_rows,
    in_features,
    out_features,
    split_tiles,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    ADDS_SPLITS: tl.constexpr,
    BITS: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
):
    """Each split of the tiles is summed from zero. The output is [splits, rows, out_features].

    With ADDS_SPLITS, a program takes every split and adds them as `add_splits` does. The bias may be None.
    """
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    first, end = tl.program_id(2) * split_tiles, (in_features + TILE - 1) // TILE
    if not ADDS_SPLITS:
        end = tl.minimum(end, first + split_tiles)
    is_row, existing = rows < num_rows, tl.minimum(features, out_features - 1)
    sums = tl.full([FEATURES, ROWS], 0, tl.float32)
    total = sums
    for tile in range(first, end):
        weights = dequantize_tile(
            codes, high_bits, headers, tile, existing, out_features,
            BITS, EXPONENT_BITS, ZERO, GROUP_SIZE, SCALE_TYPE, HAS_OFFSETS,
        )  # fmt: skip
        terms = tile * TILE + tl.arange(0, TILE)[:, None]
        inputs = tl.load(x + rows * in_features + terms, is_row & (terms < in_features), 0.0)
        # The weights are the left operand, which tensor cores take from registers.
        sums = tl.dot(tl.reshape(weights.to(inputs.dtype), [FEATURES, TILE]), inputs, sums, input_precision="ieee")
        if ADDS_SPLITS:  # noqa: SIM102 - the compiler drops only a branch on a constant alone
            if (tile + 1) % split_tiles == 0:
                total += sums
                sums = tl.full([FEATURES, ROWS], 0, tl.float32)
    if ADDS_SPLITS:
        sums += total
    if bias is not None:
        sums += tl.load(bias + existing).to(tl.float32)[:, None]
    places = (tl.program_id(2) * num_rows + rows) * out_features + features[:, None]
    tl.store(output + places, sums, is_row & (features < out_features)[:, None])


@triton.jit(do_not_specialize=["num_rows", "num_splits"])
def add_splits(parts, bias, output, num_rows, out_features, num_splits, PIECE: tl.constexpr):
    """[splits, rows, out_features] -> [rows, out_features], in the order of the splits."""
    row, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    inside = features < out_features
    total = tl.full([PIECE], 0, tl.float32)
    for split in range(num_splits):
        total += tl.load(parts + (split * num_rows + row) * out_features + features, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + features, inside, 0.0).to(tl.float32)
    tl.store(output + row * out_features + features, total, inside)


@triton.jit
def reorder_inputs(x, input_order, output, in_features, width, PIECE: tl.constexpr):
    """[rows, in_features] -> [rows, width]. Gathering once leaves the product with contiguous loads."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    features = tl.load(input_order + columns, columns < width, -1)
    tl.store(
        output + row * width + columns, tl.load(x + row * in_features + features, features >= 0, 0.0), columns < width
    )


@triton.jit
def embed_quantized(
    tokens,
    codes,
    high_bits,
    headers,
    input_order,
    output,
    width,
    vocab_size,
    BITS: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
):
    """A program takes one tile of one token's row. `input_order` may be None."""
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tl.load(tokens + index + tl.arange(0, 1))
    values = dequantize_tile(
        codes, high_bits, headers, tile, token, vocab_size,
        BITS, EXPONENT_BITS, ZERO, GROUP_SIZE, SCALE_TYPE, HAS_OFFSETS,
    )  # fmt: skip
    columns = tile * TILE + tl.arange(0, TILE)
    if input_order is not None:
        columns = tl.load(input_order + columns)
    tl.store(output + index * width + columns, tl.reshape(values, [TILE]), (columns >= 0) & (columns < width))
