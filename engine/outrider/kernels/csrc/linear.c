// output = input x weights^T (x scale) (+ bias), on weights packed as [panel][depth / 2][PANEL][2].
//
// The weights stream from memory once, a chunk at a time. While all rows work on the chunk in L1, the next one is
// prefetched at an even pace, so a pass costs the larger of its memory time and its arithmetic, not their sum.
#include <stdbool.h>

#include "simd.h"

#define CHUNK_DEPTH 256
#define PREFETCH_BYTES 8192 // how far ahead a lone tile reads; at half of this, 12 rows take 15% longer
#define ROWS_PER_SWEEP (24 * TILE_ROWS) // rows whose partial sums are kept between chunks

// Staged input is [chunk][row][CHUNK_DEPTH], so that each sweep over a panel reads it front to back.
static void stage_row(const Call *call, const Batch *batch, int64_t row, int thread) {
    int64_t width = call->input_width, num_rows = count_rows(call, batch);
    for (int64_t start = 0; start < width; start += CHUNK_DEPTH) {
        const float *restrict source = call->input + row * padded(width) + start;
        Operand *restrict staged = (Operand *)call->staging + start * num_rows + row * CHUNK_DEPTH;
        int64_t count = MIN(CHUNK_DEPTH, width - start);
        for (int64_t index = 0; index < count; index++) staged[index] = to_operand(source[index]);
        for (int64_t index = count; index < padded(count); index++) staged[index] = 0;
    }
}

typedef struct {
    const char *weights, *ahead;
    int64_t depth, ahead_step;
    bool is_first;
} Chunk;

INLINE void multiply_tile(int rows, bool is_int8, Chunk *chunk, const Operand *input, Floats (*partial)[2]) {
    Floats sums[TILE_ROWS][2];
    EACH_ROW(row, rows) for (int half = 0; half < 2; half++)
        sums[row][half] = chunk->is_first ? splat(0) : partial[row][half];

    const int step_bytes = 2 * PANEL * (is_int8 ? 1 : 2);
    const char *weights = chunk->weights, *ahead = chunk->ahead;
    const char *next_input = (const char *)(input + rows * CHUNK_DEPTH);
    const int64_t ahead_step = chunk->ahead_step;
    for (const Operand *end = input + chunk->depth; input < end; input += 2, weights += step_bytes) {
        __builtin_prefetch(ahead);
        if (step_bytes > 64) __builtin_prefetch(ahead + 64);
        ahead += ahead_step;
        if (rows == TILE_ROWS) __builtin_prefetch(next_input += 2 * rows * sizeof(Operand));
        Pairs left = is_int8 ? load_int8_pairs((const int8_t *)weights) : load_pairs((const bf16 *)weights);
        Pairs right = is_int8 ? load_int8_pairs((const int8_t *)weights + PANEL)
                              : load_pairs((const bf16 *)weights + PANEL);
        EACH_ROW(row, rows) {
            sums[row][0] = dot_pairs(sums[row][0], left, input + row * CHUNK_DEPTH);
            sums[row][1] = dot_pairs(sums[row][1], right, input + row * CHUNK_DEPTH);
        }
    }
    chunk->ahead = ahead;
    EACH_ROW(row, rows) for (int half = 0; half < 2; half++) partial[row][half] = sums[row][half];
}

static void write_sums(const Call *call, int64_t panel, int64_t first_row, int64_t rows, Floats (*sums)[2]) {
    for (int64_t row = 0; row < rows; row++)
        for (int half = 0; half < 2; half++) {
            int64_t column = panel * PANEL + half * LANES;
            Floats sum = sums[row][half];
            if (call->scale) sum *= *(const Floats *)(call->scale + column);
            if (call->bias) sum += *(const Floats *)(call->bias + column);
            *(Floats *)(call->output + (first_row + row) * padded(call->output_width) + column) = sum;
        }
}

INLINE void multiply_panel(bool is_int8, const Call *call, const Batch *batch, int64_t panel) {
    const int64_t depth = padded(call->input_width), num_rows = count_rows(call, batch);
    const int64_t bytes_per_depth = PANEL * (is_int8 ? 1 : 2);
    _Alignas(64) Floats sums[ROWS_PER_SWEEP][2];
    for (int64_t first_row = 0; first_row < num_rows; first_row += ROWS_PER_SWEEP) {
        int rows = MIN(ROWS_PER_SWEEP, num_rows - first_row), num_tiles = divide_up(rows, TILE_ROWS);
        int short_tile = rows / num_tiles, num_long_tiles = rows % num_tiles;
        for (int64_t start = 0; start < depth; start += CHUNK_DEPTH) {
            Chunk chunk = {.depth = MIN(CHUNK_DEPTH, depth - start), .is_first = start == 0};
            chunk.weights = (const char *)call->weights + (panel * depth + start) * bytes_per_depth;
            chunk.ahead = chunk.weights + (num_tiles == 1 ? PREFETCH_BYTES : CHUNK_DEPTH * bytes_per_depth);
            chunk.ahead_step = divide_up(2 * bytes_per_depth, num_tiles);
            const Operand *input = (const Operand *)call->staging + start * num_rows + first_row * CHUNK_DEPTH;
            for (int tile = 0, row = 0; tile < num_tiles; tile++) {
                int tile_rows = short_tile + (tile < num_long_tiles);
                WITH_CONSTANT_ROWS(tile_rows, multiply_tile, is_int8, &chunk, input + row * CHUNK_DEPTH, sums + row)
                row += tile_rows;
            }
        }
        write_sums(call, panel, first_row, rows, sums);
    }
}

static void multiply_bf16_panel(const Call *call, const Batch *batch, int64_t panel, int thread) {
    multiply_panel(false, call, batch, panel);
}

static void multiply_int8_panel(const Call *call, const Batch *batch, int64_t panel, int thread) {
    multiply_panel(true, call, batch, panel);
}

// Weights that come with a scale for each column are int8.
EXPORT void linear(const Call *call, const Batch *batch) {
    if (count_rows(call, batch) == 0) return;
    parallel_for(stage_row, call, batch, count_rows(call, batch));
    Task *multiply = call->scale ? multiply_int8_panel : multiply_bf16_panel;
    parallel_for(multiply, call, batch, padded(call->output_width) / PANEL);
}
