// output += input x A^T x B^T, with the A and B of each row's own adapter. A row of the base model is not touched.
//
// The call holds a LoraStack (models/lora_stack.py): `details` is its table of updates, `num_heads` the updates of one
// adapter, `depth` its largest rank, and `other_width` its widest update. Adjacent rows of one adapter share a tile.
#include "simd.h"

#define RANKS 2 // rows of A in a tile; every rank is a multiple
#define LORA_ROWS 4
#define TASK_ROWS 32
#define TASK_COLUMNS 512

typedef struct {
    int64_t rank, a_start, b_start, first_column, width;
} Update;

// One update of some rows. `shrunk` is the first row's input x A^T.
typedef struct {
    const Update *update;
    const float *input;
    float *shrunk, *output;
    int64_t input_stride, shrunk_stride, output_stride;
} Tile;

INLINE int64_t find_adapter(const Call *call, const Batch *batch, int64_t row) {
    return batch->adapters[call->logit_rows_only ? batch->logit_rows[row] : row];
}

INLINE void shrink(int rows, const Call *call, const Tile *tile, int64_t first_rank) {
    const int64_t depth = call->input_width;
    const bf16 *a = (const bf16 *)call->weights + tile->update->a_start + first_rank * depth;
    Floats sums[LORA_ROWS][RANKS] = {0};
    int64_t start = 0;
    for (; start + LANES <= depth; start += LANES)
        EACH_ROW(rank, RANKS) {
            const Floats weights = load_bf16(a + rank * depth + start);
            EACH_ROW(row, rows) {
                const Floats input = *(const Floats *)(tile->input + row * tile->input_stride + start);
                sums[row][rank] = multiply_add(weights, input, sums[row][rank]);
            }
        }
    EACH_ROW(row, rows) EACH_ROW(rank, RANKS) {
        float sum = sum_lanes(sums[row][rank]);
        for (int64_t index = start; index < depth; index++)
            sum += from_bf16(a[rank * depth + index]) * tile->input[row * tile->input_stride + index];
        tile->shrunk[row * tile->shrunk_stride + first_rank + rank] = sum;
    }
}

INLINE void expand(int rows, const Call *call, const Tile *tile, int64_t column) {
    const int64_t width = tile->update->width, end = MIN(width, column + TASK_COLUMNS);
    const bf16 *b = (const bf16 *)call->weights + tile->update->b_start;
    for (; column + PANEL <= end; column += PANEL) {
        Floats sums[LORA_ROWS][2] = {0};
        for (int64_t rank = 0; rank < tile->update->rank; rank++)
            EACH_HALF(half) {
                const Floats weights = load_bf16(b + rank * width + column + half * LANES);
                EACH_ROW(row, rows) {
                    const Floats shrunk = splat(tile->shrunk[row * tile->shrunk_stride + rank]);
                    sums[row][half] = multiply_add(weights, shrunk, sums[row][half]);
                }
            }
        EACH_ROW(row, rows) EACH_HALF(half) {
            *(Floats *)(tile->output + row * tile->output_stride + column + half * LANES) += sums[row][half];
        }
    }
    for (; column < end; column++)
        for (int row = 0; row < rows; row++) {
            float sum = 0;
            for (int64_t rank = 0; rank < tile->update->rank; rank++)
                sum += from_bf16(b[rank * width + column]) * tile->shrunk[row * tile->shrunk_stride + rank];
            tile->output[row * tile->output_stride + column] += sum;
        }
}

INLINE void run_tile(int rows, const Call *call, const Tile *tile, int64_t piece, bool expands) {
    if (expands && piece * TASK_COLUMNS < tile->update->width) expand(rows, call, tile, piece * TASK_COLUMNS);
    if (!expands && piece * RANKS < tile->update->rank) shrink(rows, call, tile, piece * RANKS);
}

// The pieces of one update: some rows of its A, or some columns of its B.
INLINE int64_t count_pieces(const Call *call, bool expands) {
    return expands ? divide_up(call->other_width, TASK_COLUMNS) : call->depth / RANKS;
}

INLINE void run_task(const Call *call, const Batch *batch, int64_t task, bool expands) {
    const int64_t num_pieces = count_pieces(call, expands), num_updates = call->num_heads;
    const int64_t piece = task % num_pieces, index = task / num_pieces % num_updates;
    const int64_t first = task / num_pieces / num_updates * TASK_ROWS;
    const int64_t end = MIN(first + TASK_ROWS, count_rows(call, batch));
    Tile tile = {.input_stride = padded(call->input_width),
                 .shrunk_stride = padded(num_updates * call->depth),
                 .output_stride = padded(call->output_width)};
    for (int64_t row = first, rows; row < end; row += rows) {
        const int64_t adapter = find_adapter(call, batch, row);
        for (rows = 1; rows < MIN(LORA_ROWS, end - row) && find_adapter(call, batch, row + rows) == adapter;) rows++;
        tile.update = (const Update *)call->details + adapter * num_updates + index;
        tile.input = call->input + row * tile.input_stride;
        tile.shrunk = (float *)call->staging + row * tile.shrunk_stride + index * call->depth;
        tile.output = call->output + row * tile.output_stride + tile.update->first_column;
        switch (rows) { // as a constant, so that the sums stay in registers
        case 1: run_tile(1, call, &tile, piece, expands); break;
        case 2: run_tile(2, call, &tile, piece, expands); break;
        case 3: run_tile(3, call, &tile, piece, expands); break;
        default: run_tile(LORA_ROWS, call, &tile, piece, expands);
        }
    }
}

static void shrink_task(const Call *call, const Batch *batch, int64_t task, int thread) {
    run_task(call, batch, task, false);
}

static void expand_task(const Call *call, const Batch *batch, int64_t task, int thread) {
    run_task(call, batch, task, true);
}

EXPORT void add_lora(const Call *call, const Batch *batch) {
    if (!batch->adapters) return;
    const int64_t count = divide_up(count_rows(call, batch), TASK_ROWS) * call->num_heads;
    parallel_for(shrink_task, call, batch, count * count_pieces(call, false));
    parallel_for(expand_task, call, batch, count * count_pieces(call, true));
}
