// What the quantized layouts share: how codes are packed, and how inputs are rounded to int8.
//
// The inputs' scales belong to one row, the sums of products are exact integers, and the floats are added in the order
// of the weights. So a row's result depends on no other row.
#pragma once
#include "layout.h"

#define STEP_DEPTH 32 // the weights of a column that one turn of an inner loop multiplies
#define STEP_QUADS (STEP_DEPTH / 4)
#define CODE_BYTES(bits, depth) (PANEL * (depth) * (bits) / 8)
#define STEP_PREFETCHES(bits) (CODE_BYTES(bits, STEP_DEPTH) / CACHE_LINE + 2) // the scales take up to two lines more
#define IN_EACH_BYTE 0x01010101

typedef Ints Words[2]; // a word of each of a panel's columns, by half

typedef struct {
    int8_t values[CHUNK_DEPTH];
    float scales[CHUNK_DEPTH / STEP_DEPTH];
    union { // what it takes to subtract each group's zero or minimum
        int32_t first_sums[CHUNK_DEPTH / 16];
        float sums[CHUNK_DEPTH / STEP_DEPTH];
        int8_t digits[2][CHUNK_DEPTH / STEP_DEPTH];
    };
} Input;

// Returns quad `index` of the codes that start at `words`.
//   4 bits: a word has two quads, in its low and its high nibbles.
//   5 bits: four such words are followed by one in which bit i of each byte tops quad i.
//   6 bits: three words have a quad each in their low bits. Their top two bits make a fourth, lowest first.
INLINE Ints unpack_quad(int bits, const Words *words, int index, int half) {
    if (bits == 8) return words[index][half];
    if (bits == 6) {
        words += index / 4 * 3;
        if (index % 4 < 3) return words[index % 4][half] & 0x3f * IN_EACH_BYTE;
        return (words[0][half] >> 6 & 0x03 * IN_EACH_BYTE) | (words[1][half] >> 4 & 0x0c * IN_EACH_BYTE) |
               (words[2][half] >> 2 & 0x30 * IN_EACH_BYTE);
    }
    words += index / STEP_QUADS * bits, index %= STEP_QUADS;
    const Ints nibbles = words[index / 2][half] >> index % 2 * 4 & 0x0f * IN_EACH_BYTE;
    if (bits == 4) return nibbles;
    const Ints tops = index < 4 ? words[4][half] << (4 - index) : words[4][half] >> (index - 4);
    return nibbles | (tops & 0x10 * IN_EACH_BYTE);
}

INLINE int unpack_code(int bits, const Words *words, int index, int column) {
    return unpack_quad(bits, words, index / 4, column / LANES)[column % LANES] >> index % 4 * 8 & 0xff;
}

// Spreads a step's prefetches over its quads. A full tile is likely to be followed by another, which needs its input.
INLINE void prefetch_for_quad(int bits, int quad, int rows, const char **weights, int64_t step, const char **input) {
    const int count = STEP_PREFETCHES(bits);
    UNROLLED for (int done = count * quad / STEP_QUADS; done < count * (quad + 1) / STEP_QUADS; done++)
        prefetch_next(weights, step);
    if (rows == TILE_ROWS && quad % (TILE_ROWS > 6 ? 1 : 2) == 0) prefetch_next(input, CACHE_LINE);
}

// Returns the scale.
INLINE float round_to_int8(const float *restrict input, int count, int8_t *restrict values) {
    int32_t largest = 0; // as integers, magnitudes sort the same way and the loop vectorises
    for (int index = 0; index < count; index++) largest = MAX(largest, load_word(input + index) & 0x7fffffff);
    float peak;
    memcpy(&peak, &largest, sizeof peak);
    const float factor = 127 / MAX(peak, 1e-30f);
    for (int index = 0; index < count; index++) {
        const float shifted = input[index] * factor + ROUNDER;
        values[index] = (int8_t)load_word(&shifted);
    }
    return peak / 127;
}

INLINE int32_t sum_values(const int8_t *values, int count) {
    int32_t sum = 0;
    for (int index = 0; index < count; index++) sum += values[index];
    return sum;
}

// What a sum of dot_codes starts from, so that each code counts as code - zero. Narrow sums then end in range.
INLINE int32_t find_first_sum(const int8_t *values, int count, int zero) {
    if (!HAS_NARROW_SUMS) return -zero * sum_values(values, count);
    Ints sum = {0};
    for (int index = 0; index < count; index += 4)
        sum = dot_codes(sum, (Ints){0} + zero * IN_EACH_BYTE, load_word(values + index));
    return (uint32_t)(uint16_t)-(sum[0] >> 16) << 16 | (uint16_t)-sum[0];
}

INLINE Ints same_factors(int factor) { return to_factors((Ints){0} + factor, 0); }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Defines layout_NAME from a file's `Format`, stage_input, multiply_tile and read_column.
#define QUANTIZED_LAYOUT(name, bits, depth, header_bytes, ...)                                                         \
    static const Format name = {bits, __VA_ARGS__};                                                                    \
    static void name##_stage(const float *input, void *staged) { stage_input(name, input, staged); }                   \
    static void name##_multiply(int rows, Chunk *chunk, const void *staged, Floats (*sums)[2]) {                       \
        WITH_CONSTANT_ROWS(rows, multiply_tile, name, chunk, staged, sums)                                             \
    }                                                                                                                  \
    static void name##_read(const char *unit, int column, float *values) { read_column(name, unit, column, values); }  \
    EXPORT const Layout layout_##name = {                                                                              \
        .unit_depth = depth,                                                                                           \
        .unit_bytes = (header_bytes) + CODE_BYTES(bits, depth),                                                        \
        .staged_bytes = sizeof(Input),                                                                                 \
        .prefetches = (depth) / STEP_DEPTH * STEP_PREFETCHES(bits),                                                    \
        .stage = name##_stage,                                                                                         \
        .multiply = name##_multiply,                                                                                   \
        .read = name##_read,                                                                                           \
    };
