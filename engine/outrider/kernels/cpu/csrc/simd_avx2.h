// The primitives of simd.h for AVX2.
#pragma once
#include "simd_x86.h"

#define TILE_ROWS 6 // two sums a row, in 12 of the 16 registers
#define HAS_NARROW_SUMS true
#define QUAD_OFFSET 0

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    // In assembly, because GCC 12 picks the forms that overwrite a factor, and then runs out of registers.
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats load_float16(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }
INLINE Floats load_bf16(const void *source) {
    return (Floats)((Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)) << 16);
}

INLINE Ints load_quads(Ints stored) { return stored ^ (int32_t)0x80808080; }
INLINE Ints dot_quads(Ints sum, Ints weights, int32_t quad) {
    // With the signs moved to one side, a sum of two products fits in 16 bits.
    __m256i signed_quads = _mm256_sign_epi8(_mm256_set1_epi32(quad), (__m256i)weights);
    __m256i halves = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), signed_quads);
    sum += (Ints)_mm256_madd_epi16(halves, _mm256_set1_epi16(1));
    __asm__("" : "+x"(sum)); // or the compiler reorders the sums and runs out of registers
    return sum;
}

INLINE Ints dot_codes(Ints sum, Ints codes, int32_t quad) {
    sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(quad)));
    __asm__("" : "+x"(sum));
    return sum;
}
INLINE Ints scale_sum(Ints sum, Ints factors) { return (Ints)_mm256_madd_epi16((__m256i)sum, (__m256i)factors); }
INLINE Ints to_factors(Ints quads, int byte) {
    const Ints to_high_bytes = (Ints){0, 4, 8, 12, 0, 4, 8, 12} * 0x01000100 + byte * 0x01000100;
    return (Ints)_mm256_srai_epi16(_mm256_shuffle_epi8((__m256i)quads, (__m256i)to_high_bytes), 8);
}
INLINE Ints look_up(const uint8_t *table, Ints codes) {
    return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)codes);
}
