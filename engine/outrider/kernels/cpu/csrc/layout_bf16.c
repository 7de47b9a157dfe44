// Dense weights. A unit is 16 pairs of each column.
#include "layout.h"

#define UNIT_DEPTH 32
#define STEP_BYTES (4 * PANEL) // of weights, in one turn of the inner loop
#define PREFETCHES_PER_STEP ((STEP_BYTES + CACHE_LINE - 1) / CACHE_LINE)

static void stage(const float *restrict input, void *destination) {
    Operand *restrict staged = destination;
    for (int index = 0; index < CHUNK_DEPTH; index++) staged[index] = to_operand(input[index]);
}

INLINE void multiply_tile(int rows, Chunk *chunk, const Operand *input, Floats (*partial)[2]) {
    Floats sums[TILE_ROWS][2];
    EACH_ROW(row, rows) EACH_HALF(half) sums[row][half] = partial[row][half];

    const char *weights = chunk->weights, *ahead = chunk->ahead;
    const char *next_input = (const char *)(input + rows * CHUNK_DEPTH);
    const int64_t ahead_step = chunk->ahead_step;
    for (const Operand *end = input + chunk->depth; input < end; input += 2, weights += STEP_BYTES) {
        UNROLLED for (int count = 0; count < PREFETCHES_PER_STEP; count++) prefetch_next(&ahead, ahead_step);
        if (rows == TILE_ROWS) prefetch_next(&next_input, 2 * rows * sizeof(Operand));
        EACH_PART(part) {
            Pairs pairs[2];
            EACH_HALF(half) pairs[half] = load_pairs((const bf16 *)weights + half * PANEL, part);
            EACH_ROW(row, rows) EACH_HALF(half)
                sums[row][half] = dot_pairs(sums[row][half], pairs[half], input + row * CHUNK_DEPTH + part);
            __asm__("" : "+r"(weights)); // so that the next part loads the weights again, and no sum is spilled
        }
    }
    chunk->ahead = ahead;
    EACH_ROW(row, rows) EACH_HALF(half) partial[row][half] = sums[row][half];
}

static void multiply(int rows, Chunk *chunk, const void *staged, Floats (*sums)[2]) {
    WITH_CONSTANT_ROWS(rows, multiply_tile, chunk, staged, sums)
}

static void read_column(const char *unit, int column, float *values) {
    const bf16 (*pairs)[PANEL][2] = (const void *)unit;
    for (int index = 0; index < UNIT_DEPTH; index++) values[index] = from_bf16(pairs[index / 2][column][index % 2]);
}

EXPORT const Layout layout_bf16 = {
    .unit_depth = UNIT_DEPTH,
    .unit_bytes = UNIT_DEPTH / 2 * STEP_BYTES,
    .staged_bytes = CHUNK_DEPTH * sizeof(Operand),
    .prefetches = UNIT_DEPTH / 2 * PREFETCHES_PER_STEP,
    .stage = stage,
    .multiply = multiply,
    .read = read_column,
};
