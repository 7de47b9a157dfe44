// output = input x weights^T (+ bias), and an embedding's look-up, on weights in any layout.
//
// The weights stream from memory once, a chunk at a time. While all rows work on the chunk in L1, the next one is
// prefetched at an even pace, so a pass costs the larger of its memory time and its arithmetic, not their sum.
#include "linear.h"

#define PREFETCH_BYTES 8192 // how far ahead a lone tile reads; at half of this, 12 rows take 15% longer
#define SWEEP_ROWS (24 * TILE_ROWS) // rows whose sums are kept between chunks

INLINE Matrix matrix_of(const Call *call) {
    return (Matrix){call->weights, call->bias,        call->layout,      call->input_order,
                    call->depth,   call->input_width, call->output_width};
}

INLINE int64_t count_panel_bytes(const Matrix *matrix) {
    return matrix->depth / matrix->layout->unit_depth * matrix->layout->unit_bytes;
}

void stage_row(const Matrix *matrix, const float *input, char *staged, int64_t num_rows, int64_t row) {
    const int32_t *order = matrix->input_order;
    for (int64_t start = 0; start < matrix->depth; start += CHUNK_DEPTH) {
        const float *source = input + start;
        float gathered[CHUNK_DEPTH];
        if (order || start + CHUNK_DEPTH > matrix->in_features) {
            const int64_t count = MIN(CHUNK_DEPTH, (order ? matrix->depth : matrix->in_features) - start);
            memset(gathered, 0, sizeof gathered);
            for (int64_t index = 0; index < count; index++) {
                const int64_t feature = order ? order[start + index] : start + index;
                if (feature >= 0) gathered[index] = input[feature];
            }
            source = gathered;
        }
        matrix->layout->stage(source, staged + find_staged(matrix, num_rows, start, row));
    }
}

static void write_sums(const Matrix *matrix, int64_t panel, float *output, int64_t rows, Floats (*sums)[2]) {
    for (int64_t row = 0; row < rows; row++)
        EACH_HALF(half) {
            int64_t column = panel * PANEL + half * LANES;
            Floats sum = sums[row][half];
            if (matrix->bias) sum += *(const Floats *)(matrix->bias + column);
            *(Floats *)(output + row * padded(matrix->out_features) + column) = sum;
        }
}

void multiply_panel(const Matrix *matrix, int64_t panel, const char *staged, int num_rows, float *output,
                    const char *next) {
    const Layout *layout = matrix->layout;
    const int chunk_bytes = CHUNK_DEPTH / layout->unit_depth * layout->unit_bytes;
    const int64_t panel_bytes = count_panel_bytes(matrix);
    const char *end = matrix->weights + count_panels(matrix) * panel_bytes;
    _Alignas(CACHE_LINE) Floats sums[SWEEP_ROWS][2];
    for (int first_row = 0; first_row < num_rows; first_row += SWEEP_ROWS) {
        const int rows = MIN(SWEEP_ROWS, num_rows - first_row), num_tiles = divide_up(rows, TILE_ROWS);
        const int short_tile = rows / num_tiles, num_long_tiles = rows % num_tiles;
        const int distance = num_tiles == 1 ? PREFETCH_BYTES : MAX(chunk_bytes, PREFETCH_BYTES / 2);
        Chunk chunk = {.weights = matrix->weights + panel * panel_bytes};
        chunk.ahead_step = divide_up(layout->unit_bytes, layout->prefetches * num_tiles);
        memset(sums, 0, rows * sizeof *sums);
        for (int64_t start = 0; start < matrix->depth; start += CHUNK_DEPTH, chunk.weights += chunk_bytes) {
            chunk.depth = MIN(CHUNK_DEPTH, matrix->depth - start);
            chunk.ahead = chunk.weights + distance;
            if (next && chunk.ahead >= end) chunk.ahead = next + (chunk.ahead - end);
            for (int tile = 0, row = 0; tile < num_tiles; tile++) {
                const int tile_rows = short_tile + (tile < num_long_tiles);
                const char *input = staged + find_staged(matrix, num_rows, start, first_row + row);
                layout->multiply(tile_rows, &chunk, input, sums + row);
                row += tile_rows;
            }
        }
        write_sums(matrix, panel, output + first_row * padded(matrix->out_features), rows, sums);
    }
}

static void stage_task(const Call *call, const Batch *batch, int64_t row, int thread) {
    const Matrix matrix = matrix_of(call);
    stage_row(&matrix, call->input + row * padded(call->input_width), call->staging, count_rows(call, batch), row);
}

static void multiply_task(const Call *call, const Batch *batch, int64_t panel, int thread) {
    const Matrix matrix = matrix_of(call);
    multiply_panel(&matrix, panel, call->staging, count_rows(call, batch), call->output, NULL);
}

EXPORT void linear(const Call *call, const Batch *batch) {
    if (count_rows(call, batch) == 0) return;
    parallel_for(stage_task, call, batch, count_rows(call, batch));
    parallel_for(multiply_task, call, batch, padded(call->output_width) / PANEL);
}

// An embedding is laid out as an output layer is, with a column for each token, so the two can share their memory.
static void embed_row(const Call *call, const Batch *batch, int64_t row, int thread) {
    const Layout *layout = call->layout;
    const int64_t token = batch->tokens[row], width = call->output_width;
    const Matrix table = matrix_of(call);
    const char *unit = table.weights + token / PANEL * count_panel_bytes(&table);
    float *output = call->output + row * padded(width);
    for (int64_t start = 0; start < width; start += layout->unit_depth, unit += layout->unit_bytes) {
        float values[CHUNK_DEPTH];
        layout->read(unit, token % PANEL, values);
        memcpy(output + start, values, MIN(layout->unit_depth, width - start) * sizeof(float));
    }
}

EXPORT void embed(const Call *call, const Batch *batch) { parallel_for(embed_row, call, batch, batch->num_rows); }
