"""Turns a tile of codes into its weights, with the bits that `LinearWeight.dequantize` gives. See layout.py.

Values are [rows, 8 planes, 16]. A thread holds all the planes of its words, so whatever depends only on the plane is
a constant in the compiled code.
"""

import triton
import triton.language as tl

from outrider.kernels.cuda.quantized import layout

TILE, PLANE = tl.constexpr(layout.TILE), tl.constexpr(layout.PLANE)


@triton.jit
def dequantize_tile(
    codes,
    high_bits,
    headers,
    tile,
    rows,
    num_rows,
    BITS: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
):
    """Returns [len(rows), 8, 16] in float32. `rows` must all be below `num_rows`, which is the matrix's."""
    LOW_BITS: tl.constexpr = 8 if BITS == 8 else 4
    HAS_BLOCKS: tl.constexpr = SCALE_TYPE == "int8"
    SCALE_BITS: tl.constexpr = 8 if HAS_BLOCKS else 32 if SCALE_TYPE == "float32" else 16
    SCALE_WORDS: tl.constexpr = (TILE // GROUP_SIZE * SCALE_BITS + 31) // 32
    OFFSET_WORDS: tl.constexpr = (TILE // GROUP_SIZE + 3) // 4 if HAS_OFFSETS else 0
    planes = tl.arange(0, TILE // PLANE)[None, :, None]
    groups, places = planes // (GROUP_SIZE // PLANE), rows[:, None, None] * PLANE + tl.arange(0, PLANE)[None, None, :]
    first_row = tl.cast(tile, tl.int64) * num_rows

    header = headers + first_row * (SCALE_WORDS + OFFSET_WORDS + HAS_BLOCKS) + rows[:, None, None]
    scales = _select_words(header, num_rows, groups * SCALE_BITS, SCALE_WORDS) >> groups * SCALE_BITS % 32
    zeros = ZERO
    if HAS_OFFSETS:
        offsets = _select_words(header + SCALE_WORDS * num_rows, num_rows, groups * 8, OFFSET_WORDS)
        offsets = (offsets >> groups * 8 % 32 & 255).to(tl.float32)
        if not HAS_BLOCKS:
            zeros = offsets
    if HAS_BLOCKS:
        block = tl.load(header + (SCALE_WORDS + OFFSET_WORDS) * num_rows)
        scales = (scales << 24 >> 24).to(tl.float32) * _read_float(block, "float16")
    else:
        scales = _read_float(scales, SCALE_TYPE)

    first_word = codes + first_row * (LOW_BITS // 4 * PLANE) + places
    words, shifts = (
        _select_words(first_word, num_rows * PLANE, planes * LOW_BITS, LOW_BITS // 4),
        planes * LOW_BITS % 32,
    )
    if EXPONENT_BITS:
        # The sign, exponent and mantissa move to float32's places, and a product corrects the exponent's bias. That
        # is right for subnormals too, and needs no 8-bit float type. FP8's NaN reads as 480.
        MASK: tl.constexpr = -(1 << 31) | ((1 << BITS - 1) - 1) << 24 + EXPONENT_BITS - BITS
        levels = (words << 32 - BITS - shifts >> 8 - EXPONENT_BITS & MASK).to(tl.float32, bitcast=True)
        levels *= 2.0 ** (128 - (1 << EXPONENT_BITS - 1))
    else:
        # Converting integers is slow. So a code stays where it is in its half of the word, and becomes the mantissa
        # of a power of two at which its lowest bit is worth 1.
        lowest = shifts % 16
        powers = 127 + 23 - lowest << 23
        floats = words >> shifts - lowest & (1 << LOW_BITS) - 1 << lowest | powers
        if BITS > LOW_BITS:
            high = tl.load(high_bits + first_row * PLANE + places).to(tl.int32)
            floats |= (high >> planes * (BITS - 4) & (1 << BITS - 4) - 1) << lowest + 4
        levels = floats.to(tl.float32, bitcast=True) - (powers.to(tl.float32, bitcast=True) + zeros)
    values = levels * scales
    if HAS_OFFSETS and HAS_BLOCKS:
        values -= offsets * _read_float(block >> 16, "float16")
    return values


@triton.jit
def _select_words(first, stride, bit_indices, COUNT: tl.constexpr):
    """Loads COUNT words that are `stride` apart, and gives each plane the one that holds its bit."""
    words = tl.load(first)
    for index in tl.static_range(1, COUNT):
        words = tl.where(bit_indices // 32 == index, tl.load(first + index * stride), words)
    return words


@triton.jit
def _read_float(words, TYPE: tl.constexpr):
    """From the lowest bits."""
    if TYPE == "float16":
        values = words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "bfloat16":
        values = (words << 16).to(tl.float32, bitcast=True)
    else:
        values = words.to(tl.float32, bitcast=True)
    return values
