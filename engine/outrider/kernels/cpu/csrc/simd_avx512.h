// The primitives of simd.h for AVX-512 with VNNI, with and without BF16.
#pragma once
#include "simd_x86.h"

#define TILE_ROWS 12 // two sums a row, in 24 of the 32 registers
#define HAS_NARROW_SUMS false
#define QUAD_OFFSET 128

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats load_float16(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }
INLINE Floats load_bf16(const void *source) {
    return (Floats)((Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)) << 16);
}

INLINE Ints load_quads(Ints stored) { return stored; }
INLINE Ints dot_quads(Ints sum, Ints weights, int32_t quad) {
#if defined(__clang__) || defined(EMULATED)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, _mm512_set1_epi32(quad));
#else
    // In assembly, because GCC 12 copies every sum through another register for the intrinsic.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(_mm512_set1_epi32(quad)));
    return sum;
#endif
}

INLINE Ints dot_codes(Ints sum, Ints codes, int32_t quad) { return dot_quads(sum, codes, quad); }
INLINE Ints scale_sum(Ints sum, Ints factors) { return sum * factors; }
INLINE Ints to_factors(Ints quads, int byte) { return quads << (24 - 8 * byte) >> 24; }
INLINE Ints look_up(const uint8_t *table, Ints codes) {
    return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)codes);
}

#ifdef __AVX512BF16__
#define HAS_BF16_PRODUCTS

typedef __m512bh Pairs;

INLINE Pairs load_pairs(const bf16 *source, int part) { return (Pairs)_mm512_loadu_si512(source); }
INLINE Floats dot_pairs(Floats sum, Pairs weights, const bf16 *pair) {
    return _mm512_dpbf16_ps(sum, weights, (Pairs)_mm512_set1_epi32(load_word(pair)));
}
#endif
