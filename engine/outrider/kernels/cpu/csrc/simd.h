// The vector types, and the primitives that each instruction set defines. The other files are compiled for each set.
//
// In a vector of weights, each 32-bit lane belongs to one column. It holds a "pair" of consecutive bf16 values, or a
// "quad" of four consecutive codes, one in each byte. Each instruction set defines:
//
//   has_instructions, BASELINE    whether this CPU runs the build, and what keeps its instructions out of a function
//   pause_briefly                 one turn of a busy wait
//   get_float_mode, set_float_mode, FLUSH_DENORMALS
//       the thread's floating-point control register, and its bits that turn denormals into zeros
//   TILE_ROWS                     the rows whose sums fit in registers
//   splat, multiply_add, maximum  on Floats
//   load_float16, load_bf16       LANES consecutive 16-bit floats
//   dot_quads(sum, load_quads(codes), quad)
//       adds the products of 8-bit codes with four int8 inputs. A code counts as code - 128 + QUAD_OFFSET.
//   dot_codes(sum, codes, quad)
//       the same for codes under 64, which count as they are. With HAS_NARROW_SUMS, a lane of the result is two 16-bit
//       sums that wrap around: one of the quads' first two products, and one of their last two.
//   scale_sum(sum, to_factors(quads, byte))
//       a result of dot_codes, as a 32-bit integer, times that signed byte of each quad
//   look_up(table, codes)         replaces each 4-bit code with its byte of the table
#pragma once
#include <string.h>

#include "kernels.h"

#if defined(__aarch64__)
#define LANES 4
#elif defined(__AVX512F__)
#define LANES 16
#else
#define LANES 8
#endif
#define ROUNDER 0x1.8p23f // adding it leaves the nearest integer in the low bits
#define PANEL (2 * LANES) // columns that one tile computes

// With `aligned` before `may_alias`, GCC 14 for Arm stops with an internal error.
typedef float Floats __attribute__((vector_size(4 * LANES), may_alias, aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias, aligned(2)));

INLINE int32_t load_word(const void *source) {
    int32_t word;
    memcpy(&word, source, sizeof word);
    return word;
}

#if defined(__aarch64__)
#include "simd_neon.h"
#elif defined(__AVX512F__)
#include "simd_avx512.h"
#else
#include "simd_avx2.h"
#endif

INLINE bf16 to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16; // to nearest, ties to even
}

INLINE float from_bf16(bf16 value) {
    const uint32_t bits = (uint32_t)value << 16;
    float widened;
    memcpy(&widened, &bits, sizeof widened);
    return widened;
}

INLINE Floats even_halves(Ints pairs) { return (Floats)(pairs << 16); }
INLINE Floats odd_halves(Ints pairs) { return (Floats)(pairs & ~0xffff); }

#ifdef HAS_BF16_PRODUCTS

#define PAIR_PARTS 1
typedef bf16 Operand; // an activation, as products read it

INLINE Operand to_operand(float value) { return to_bf16(value); }

#else

#define PAIR_PARTS 2 // a pair's values are multiplied one after the other
typedef float Operand;
typedef Floats Pairs;

INLINE Operand to_operand(float value) { return value; }
INLINE Pairs load_pairs(const bf16 *source, int part) {
    if (part) return odd_halves(*(const Ints *)source);
    return even_halves(*(const Ints *)source);
}
INLINE Floats dot_pairs(Floats sum, Pairs weights, const Operand *input) {
    return multiply_add(weights, splat(*input), sum);
}

#endif

INLINE float sum_lanes(Floats values) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

// e^x for x <= 0, to about 2e-7. Exactly 0 below -80, so a masked score adds nothing and no sum turns denormal.
INLINE Floats exp_nonpositive(Floats x) {
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER));
    Floats exponent = shifted - ROUNDER;
    Floats rest = multiply_add(exponent, splat(2.12194440e-4f), multiply_add(exponent, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 720);
    const float coefficients[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    for (int term = 0; term < 6; term++) series = multiply_add(series, rest, splat(coefficients[term]));
    Floats power_of_two = (Floats)(((Ints)shifted + 127) << 23);
    return (Floats)((Ints)(series * power_of_two) & ~(x < -80.0f));
}

INLINE Floats choose(Ints mask, Floats if_set, Floats if_clear) {
    return (Floats)((mask & (Ints)if_set) | (~mask & (Ints)if_clear));
}

INLINE Floats sigmoid(Floats x) {
    Floats decay = exp_nonpositive(-maximum(x, -x));
    return choose(x < 0.0f, decay, splat(1)) / (1.0f + decay);
}

// cap * tanh(x / cap)
INLINE Floats cap_softly(Floats x, float cap) {
    Floats decay = exp_nonpositive(maximum(x, -x) * (-2 / cap)), size = cap * (1.0f - decay) / (1.0f + decay);
    return choose(x < 0.0f, -size, size);
}

// A NaN passes through the limits, so that it reaches the logits.
INLINE Floats activate(Floats gate, Floats up, const Activation *activation) {
    const Floats limit = splat(activation->limit);
    gate = choose(gate > limit, limit, gate);
    up = choose(up > limit, limit, choose(up < -limit, -limit, up));
    return gate * sigmoid(gate * (activation->slope + activation->cubic * gate * gate)) * (up + activation->offset);
}

#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#define EACH_ROW(row, rows) UNROLLED for (int row = 0; row < (rows); row++)
#define EACH_PART(part) UNROLLED for (int part = 0; part < PAIR_PARTS; part++)
#define EACH_HALF(half) UNROLLED for (int half = 0; half < 2; half++)

// Calls function(rows, ...) with rows as a constant, so that its sums stay in registers.
#define WITH_CONSTANT_ROWS(rows, ...)                                                                                  \
    switch (rows) {                                                                                                    \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__) ROWS_CASE(4, __VA_ARGS__)        \
        ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__) ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__)        \
        ROWS_CASE(9, __VA_ARGS__) ROWS_CASE(10, __VA_ARGS__) ROWS_CASE(11, __VA_ARGS__) ROWS_CASE(12, __VA_ARGS__)     \
    }
#define ROWS_CASE(n, function, ...)                                                                                    \
    case n:                                                                                                            \
        if (n <= TILE_ROWS) function(MIN(n, TILE_ROWS), __VA_ARGS__);                                                  \
        break;
