// All that differs between AVX-512, with and without BF16, and AVX2. The other files are compiled once for each.
//
// Products take their weights as "pairs": each 32-bit lane holds two consecutive bf16 values of one column.
// Or as "quads": four consecutive int8 values, each stored plus 128.
#pragma once
#include <immintrin.h>
#include <string.h>

#include "kernels.h"

INLINE bf16 to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16; // to nearest, ties to even
}

#ifdef __AVX512F__
#define LANES 16
#define TILE_ROWS 12 // two sums a row, in 24 of the 32 registers
#else
#define LANES 8
#define TILE_ROWS 4
#endif
#define ROUNDER 0x1.8p23f // adding it leaves the nearest integer in the low bits
#define PANEL (2 * LANES) // columns that one tile computes

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

INLINE Floats even_halves(Ints pairs) { return (Floats)(pairs << 16); }
INLINE Floats odd_halves(Ints pairs) { return (Floats)(pairs & ~0xffff); }

#ifdef __AVX512F__

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }

#define QUAD_OFFSET 128 // the instruction reads a weight as it is stored, so each sum must start lower by as much
INLINE Ints load_quads(const uint8_t *source) { return *(const Ints *)source; }
INLINE Ints dot_quads(Ints sum, Ints weights, int32_t quad) {
    // In assembly, because GCC 12 copies every sum through another register for the intrinsic.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(_mm512_set1_epi32(quad)));
    return sum;
}

#else

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

#define QUAD_OFFSET 0
INLINE Ints load_quads(const uint8_t *source) { return *(const Ints *)source ^ (int32_t)0x80808080; }
INLINE Ints dot_quads(Ints sum, Ints weights, int32_t quad) {
    // With the signs moved to one side, a sum of two products fits in 16 bits.
    __m256i signed_quads = _mm256_sign_epi8(_mm256_set1_epi32(quad), (__m256i)weights);
    __m256i halves = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), signed_quads);
    return sum + (Ints)_mm256_madd_epi16(halves, _mm256_set1_epi16(1));
}

#endif

#ifdef __AVX512BF16__

typedef bf16 Operand; // an activation, as products read it
typedef __m512bh Pairs;

INLINE Operand to_operand(float value) { return to_bf16(value); }
INLINE Pairs load_pairs(const bf16 *source) { return (Pairs)_mm512_loadu_si512(source); }
INLINE Floats dot_pairs(Floats sum, Pairs weights, const Operand *pair) {
    int32_t both;
    memcpy(&both, pair, sizeof both);
    return _mm512_dpbf16_ps(sum, weights, (Pairs)_mm512_set1_epi32(both));
}

#else

typedef float Operand;
typedef struct {
    Floats even, odd;
} Pairs;

INLINE Operand to_operand(float value) { return value; }
INLINE Pairs load_pairs(const bf16 *source) {
    Ints pairs = *(const Ints *)source;
    return (Pairs){even_halves(pairs), odd_halves(pairs)};
}
INLINE Floats dot_pairs(Floats sum, Pairs weights, const Operand *pair) {
    return multiply_add(weights.odd, splat(pair[1]), multiply_add(weights.even, splat(pair[0]), sum));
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

#define EACH_ROW(row, rows) _Pragma("GCC unroll 12") for (int row = 0; row < (rows); row++)

// Calls function(rows, ...) with rows as a constant, so that its sums stay in registers.
#define WITH_CONSTANT_ROWS(rows, function, ...)                                                                        \
    switch (rows) {                                                                                                    \
        ROWS_CASE(1, function, __VA_ARGS__) ROWS_CASE(2, function, __VA_ARGS__) ROWS_CASE(3, function, __VA_ARGS__)    \
        ROWS_CASE(4, function, __VA_ARGS__) ROWS_CASE(5, function, __VA_ARGS__) ROWS_CASE(6, function, __VA_ARGS__)    \
        ROWS_CASE(7, function, __VA_ARGS__) ROWS_CASE(8, function, __VA_ARGS__) ROWS_CASE(9, function, __VA_ARGS__)    \
        ROWS_CASE(10, function, __VA_ARGS__) ROWS_CASE(11, function, __VA_ARGS__) ROWS_CASE(12, function, __VA_ARGS__) \
    }
#define ROWS_CASE(n, function, ...)                                                                                    \
    case n:                                                                                                            \
        if (n <= TILE_ROWS) function(MIN(n, TILE_ROWS), __VA_ARGS__);                                                  \
        break;
