// output = input x weights^T (+ bias), and an embedding's look-up, on weights in any layout.
//
// The weights stream from memory once, a chunk at a time. While all rows work on the chunk in L1, the next one is
// prefetched at an even pace, so a pass costs the larger of its memory time and its arithmetic, not their sum.
#include "layout.h"

#define PREFETCH_BYTES 8192 // how far ahead a lone tile reads; at half of this, 12 rows take 15% longer
#define SWEEP_ROWS (24 * TILE_ROWS) // rows whose sums are kept between chunks

// Staged input is [chunk][row], so that each sweep over a panel reads it front to back.
INLINE char *find_staged(const Call *call, const Batch *batch, int64_t start, int64_t row) {
    return (char *)call->staging + (start / CHUNK_DEPTH * count_rows(call, batch) + row) * call->layout->staged_bytes;
}

INLINE const char *find_panel(const Call *call, int64_t panel) {
    return (const char *)call->weights + panel * (call->depth / call->layout->unit_depth) * call->layout->unit_bytes;
}

static void stage_row(const Call *call, const Batch *batch, int64_t row, int thread) {
    const float *input = call->input + row * padded(call->input_width);
    for (int64_t start = 0; start < call->depth; start += CHUNK_DEPTH) {
        const float *source = input + start;
        float gathered[CHUNK_DEPTH];
        if (call->input_order || start + CHUNK_DEPTH > call->input_width) {
            const int64_t count = MIN(CHUNK_DEPTH, (call->input_order ? call->depth : call->input_width) - start);
            memset(gathered, 0, sizeof gathered);
            for (int64_t index = 0; index < count; index++) {
                const int64_t feature = call->input_order ? call->input_order[start + index] : start + index;
                if (feature >= 0) gathered[index] = input[feature];
            }
            source = gathered;
        }
        call->layout->stage(source, find_staged(call, batch, start, row));
    }
}

static void write_sums(const Call *call, int64_t panel, int64_t first_row, int64_t rows, Floats (*sums)[2]) {
    for (int64_t row = 0; row < rows; row++)
        EACH_HALF(half) {
            int64_t column = panel * PANEL + half * LANES;
            Floats sum = sums[row][half];
            if (call->bias) sum += *(const Floats *)(call->bias + column);
            *(Floats *)(call->output + (first_row + row) * padded(call->output_width) + column) = sum;
        }
}

static void multiply_panel(const Call *call, const Batch *batch, int64_t panel, int thread) {
    const Layout *layout = call->layout;
    const int num_rows = count_rows(call, batch);
    const int chunk_bytes = CHUNK_DEPTH / layout->unit_depth * layout->unit_bytes;
    _Alignas(CACHE_LINE) Floats sums[SWEEP_ROWS][2];
    for (int first_row = 0; first_row < num_rows; first_row += SWEEP_ROWS) {
        const int rows = MIN(SWEEP_ROWS, num_rows - first_row), num_tiles = divide_up(rows, TILE_ROWS);
        const int short_tile = rows / num_tiles, num_long_tiles = rows % num_tiles;
        const int distance = num_tiles == 1 ? PREFETCH_BYTES : MAX(chunk_bytes, PREFETCH_BYTES / 2);
        Chunk chunk = {.weights = find_panel(call, panel)};
        chunk.ahead_step = divide_up(layout->unit_bytes, layout->prefetches * num_tiles);
        memset(sums, 0, rows * sizeof *sums);
        for (int64_t start = 0; start < call->depth; start += CHUNK_DEPTH, chunk.weights += chunk_bytes) {
            chunk.depth = MIN(CHUNK_DEPTH, call->depth - start);
            chunk.ahead = chunk.weights + distance;
            for (int tile = 0, row = 0; tile < num_tiles; tile++) {
                const int tile_rows = short_tile + (tile < num_long_tiles);
                layout->multiply(tile_rows, &chunk, find_staged(call, batch, start, first_row + row), sums + row);
                row += tile_rows;
            }
        }
        write_sums(call, panel, first_row, rows, sums);
    }
}

EXPORT void linear(const Call *call, const Batch *batch) {
    if (count_rows(call, batch) == 0) return;
    parallel_for(stage_row, call, batch, count_rows(call, batch));
    parallel_for(multiply_panel, call, batch, padded(call->output_width) / PANEL);
}

// An embedding is laid out as an output layer is, with a column for each token, so the two can share their memory.
static void embed_row(const Call *call, const Batch *batch, int64_t row, int thread) {
    const Layout *layout = call->layout;
    const int64_t token = batch->tokens[row], width = call->output_width;
    const char *unit = find_panel(call, token / PANEL);
    float *output = call->output + row * padded(width);
    for (int64_t start = 0; start < width; start += layout->unit_depth, unit += layout->unit_bytes) {
        float values[CHUNK_DEPTH];
        layout->read(unit, token % PANEL, values);
        memcpy(output + start, values, MIN(layout->unit_depth, width - start) * sizeof(float));
    }
}

EXPORT void embed(const Call *call, const Batch *batch) { parallel_for(embed_row, call, batch, batch->num_rows); }
