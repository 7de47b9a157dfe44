// The matrix product's inner loops: a tile of rows times a chunk of one panel, for each format of weights.
//
// bf16: a panel is [depth / 2][PANEL] pairs.
// int8: a panel is a run of groups, each PANEL bf16 scales and then [GROUP / 4][PANEL] quads. The input is rounded to
// int8 as well, with a scale for each row and group, so a row's result still depends on no other row.
#pragma once
#include <stdbool.h>

#include "simd.h"

#define CHUNK_DEPTH 256
#define GROUP 64
#define STEP_BYTES (4 * PANEL) // of weights, in one turn of an inner loop
#define SCALE_BYTES (2 * PANEL)

typedef struct {
    const char *weights, *ahead;
    int64_t depth, ahead_step;
    bool is_first;
} Chunk;

typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t first_sum;
} InputGroup;

INLINE int64_t panel_bytes(bool is_int8, int64_t depth) {
    return is_int8 ? depth / GROUP * (SCALE_BYTES + GROUP * PANEL) : depth * PANEL * 2;
}

// The bytes of one row's chunk of staged input.
INLINE int64_t staged_bytes(bool is_int8) {
    return is_int8 ? CHUNK_DEPTH / GROUP * sizeof(InputGroup) : CHUNK_DEPTH * sizeof(Operand);
}

INLINE const char *prefetch_step(const char *ahead, int64_t step) {
    __builtin_prefetch(ahead);
    if (STEP_BYTES > 64) __builtin_prefetch(ahead + 64);
    return ahead + step;
}

INLINE void stage_bf16(const float *restrict source, int64_t count, void *destination) {
    Operand *restrict staged = destination;
    for (int64_t index = 0; index < count; index++) staged[index] = to_operand(source[index]);
    for (int64_t index = count; index < padded(count); index++) staged[index] = 0;
}

INLINE void multiply_bf16_tile(int rows, Chunk *chunk, const Operand *input, Floats (*partial)[2]) {
    Floats sums[TILE_ROWS][2];
    EACH_ROW(row, rows) for (int half = 0; half < 2; half++)
        sums[row][half] = chunk->is_first ? splat(0) : partial[row][half];

    const char *weights = chunk->weights, *ahead = chunk->ahead;
    const char *next_input = (const char *)(input + rows * CHUNK_DEPTH);
    const int64_t ahead_step = chunk->ahead_step;
    for (const Operand *end = input + chunk->depth; input < end; input += 2, weights += STEP_BYTES) {
        ahead = prefetch_step(ahead, ahead_step);
        if (rows == TILE_ROWS) __builtin_prefetch(next_input += 2 * rows * sizeof(Operand));
        Pairs left = load_pairs((const bf16 *)weights), right = load_pairs((const bf16 *)weights + PANEL);
        EACH_ROW(row, rows) {
            sums[row][0] = dot_pairs(sums[row][0], left, input + row * CHUNK_DEPTH);
            sums[row][1] = dot_pairs(sums[row][1], right, input + row * CHUNK_DEPTH);
        }
    }
    chunk->ahead = ahead;
    EACH_ROW(row, rows) for (int half = 0; half < 2; half++) partial[row][half] = sums[row][half];
}

INLINE void round_group(const float *restrict source, InputGroup *restrict group) {
    uint32_t largest = 0; // as integers, magnitudes sort the same way and the loop vectorises
    for (int index = 0; index < GROUP; index++) {
        uint32_t bits;
        memcpy(&bits, source + index, sizeof bits);
        largest = MAX(largest, bits & 0x7fffffff);
    }
    float peak;
    memcpy(&peak, &largest, sizeof peak);
    const float factor = 127 / MAX(peak, 1e-30f);
    int32_t total = 0;
    for (int index = 0; index < GROUP; index++) {
        float shifted = source[index] * factor + ROUNDER;
        int32_t bits;
        memcpy(&bits, &shifted, sizeof bits);
        total += group->values[index] = (int8_t)bits;
    }
    group->scale = peak / 127;
    group->first_sum = -QUAD_OFFSET * total;
}

INLINE void stage_int8(const float *source, int64_t count, void *destination) {
    InputGroup *groups = destination;
    for (int64_t index = 0; index < count / GROUP; index++) round_group(source + index * GROUP, groups + index);
    if (count % GROUP) {
        float rest[GROUP] = {0};
        memcpy(rest, source + count - count % GROUP, count % GROUP * sizeof(float));
        round_group(rest, groups + count / GROUP);
    }
}

// The registers are full of integer sums. `volatile` keeps the compiler from copying the others to the stack and back.
INLINE void multiply_int8_tile(int rows, Chunk *chunk, const InputGroup *input, volatile Floats (*partial)[2]) {
    const int stride = CHUNK_DEPTH / GROUP;
    if (chunk->is_first) EACH_ROW(row, rows) partial[row][0] = partial[row][1] = splat(0);

    const char *weights = chunk->weights, *ahead = chunk->ahead;
    const char *next_input = (const char *)(input + rows * stride);
    const int64_t ahead_step = chunk->ahead_step;
    for (const InputGroup *end = input + chunk->depth / GROUP; input < end; input++) {
        const Ints *scales = (const Ints *)weights; // the left half's in the even places, the right's in the odd
        weights += SCALE_BYTES;
        ahead = prefetch_step(ahead, ahead_step / 2);
        Ints sums[TILE_ROWS][2];
        EACH_ROW(row, rows) sums[row][0] = sums[row][1] = (Ints){0} + input[row * stride].first_sum;
        _Pragma("GCC unroll 1") for (int index = 0; index < GROUP; index += 4, weights += STEP_BYTES) {
            ahead = prefetch_step(ahead, ahead_step);
            if (rows == TILE_ROWS) __builtin_prefetch(next_input += rows * sizeof(InputGroup) / (GROUP / 4));
            Ints left = load_quads((const uint8_t *)weights), right = load_quads((const uint8_t *)weights + 4 * LANES);
            EACH_ROW(row, rows) {
                int32_t quad;
                memcpy(&quad, input[row * stride].values + index, sizeof quad);
                sums[row][0] = dot_quads(sums[row][0], left, quad);
                sums[row][1] = dot_quads(sums[row][1], right, quad);
            }
        }
        Floats column_scales[2] = {even_halves(*scales), odd_halves(*scales)};
        EACH_ROW(row, rows) for (int half = 0; half < 2; half++) {
            Floats sum = __builtin_convertvector(sums[row][half], Floats);
            partial[row][half] = multiply_add(sum, column_scales[half] * input[row * stride].scale, partial[row][half]);
        }
    }
    chunk->ahead = ahead;
}
