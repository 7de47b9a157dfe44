// output = input x weights^T (+ bias), on weights packed into panels of columns.
//
// The weights stream from memory once, a chunk at a time. While all rows work on the chunk in L1, the next one is
// prefetched at an even pace, so a pass costs the larger of its memory time and its arithmetic, not their sum.
#include "tiles.h"

#define PREFETCH_BYTES 8192 // how far ahead a lone tile reads; at half of this, 12 rows take 15% longer
#define ROWS_PER_SWEEP (24 * TILE_ROWS) // rows whose partial sums are kept between chunks

// Staged input is [chunk][row], so that each sweep over a panel reads it front to back.
INLINE char *find_staged(bool is_int8, const Call *call, const Batch *batch, int64_t start, int64_t row) {
    return (char *)call->staging + (start / CHUNK_DEPTH * count_rows(call, batch) + row) * staged_bytes(is_int8);
}

INLINE void stage_row(bool is_int8, const Call *call, const Batch *batch, int64_t row) {
    const int64_t width = call->input_width;
    for (int64_t start = 0; start < width; start += CHUNK_DEPTH) {
        const float *source = call->input + row * padded(width) + start;
        void *staged = find_staged(is_int8, call, batch, start, row);
        (is_int8 ? stage_int8 : stage_bf16)(source, MIN(CHUNK_DEPTH, width - start), staged);
    }
}

static void write_sums(const Call *call, int64_t panel, int64_t first_row, int64_t rows, Floats (*sums)[2]) {
    for (int64_t row = 0; row < rows; row++)
        for (int half = 0; half < 2; half++) {
            int64_t column = panel * PANEL + half * LANES;
            Floats sum = sums[row][half];
            if (call->bias) sum += *(const Floats *)(call->bias + column);
            *(Floats *)(call->output + (first_row + row) * padded(call->output_width) + column) = sum;
        }
}

INLINE void multiply_panel(bool is_int8, const Call *call, const Batch *batch, int64_t panel) {
    const int64_t num_rows = count_rows(call, batch);
    const int64_t depth = is_int8 ? divide_up(call->input_width, GROUP) * GROUP : padded(call->input_width);
    _Alignas(64) Floats sums[ROWS_PER_SWEEP][2];
    for (int64_t first_row = 0; first_row < num_rows; first_row += ROWS_PER_SWEEP) {
        int rows = MIN(ROWS_PER_SWEEP, num_rows - first_row), num_tiles = divide_up(rows, TILE_ROWS);
        int short_tile = rows / num_tiles, num_long_tiles = rows % num_tiles;
        for (int64_t start = 0; start < depth; start += CHUNK_DEPTH) {
            Chunk chunk = {.depth = MIN(CHUNK_DEPTH, depth - start), .is_first = start == 0};
            chunk.weights = (const char *)call->weights + panel_bytes(is_int8, panel * depth + start);
            chunk.ahead = chunk.weights + (num_tiles == 1 ? PREFETCH_BYTES : panel_bytes(is_int8, CHUNK_DEPTH));
            chunk.ahead_step = divide_up(STEP_BYTES, num_tiles);
            for (int tile = 0, row = 0; tile < num_tiles; tile++) {
                int tile_rows = short_tile + (tile < num_long_tiles);
                const void *input = find_staged(is_int8, call, batch, start, first_row + row);
                if (is_int8) {
                    WITH_CONSTANT_ROWS(tile_rows, multiply_int8_tile, &chunk, input, sums + row)
                } else {
                    WITH_CONSTANT_ROWS(tile_rows, multiply_bf16_tile, &chunk, input, sums + row)
                }
                row += tile_rows;
            }
        }
        write_sums(call, panel, first_row, rows, sums);
    }
}

#define LINEAR(name, is_int8)                                                                                          \
    static void name##_stage(const Call *call, const Batch *batch, int64_t row, int thread) {                          \
        stage_row(is_int8, call, batch, row);                                                                          \
    }                                                                                                                  \
    static void name##_multiply(const Call *call, const Batch *batch, int64_t panel, int thread) {                     \
        multiply_panel(is_int8, call, batch, panel);                                                                   \
    }                                                                                                                  \
    EXPORT void name(const Call *call, const Batch *batch) {                                                           \
        if (count_rows(call, batch) == 0) return;                                                                      \
        parallel_for(name##_stage, call, batch, count_rows(call, batch));                                              \
        parallel_for(name##_multiply, call, batch, padded(call->output_width) / PANEL);                                \
    }

LINEAR(linear_bf16, false)
LINEAR(linear_int8, true)
