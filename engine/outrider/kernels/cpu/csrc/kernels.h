// The records that Python hands to the kernels. ../library.py declares them again, field by field.
//
// A row is one batch token's activations. Every kernel keeps one invariant: a row's result depends only on that row and
// its own context. Each sum runs in an order fixed by the model's shape and the row's position, never by the batch, the
// tile or the thread.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define BLOCK_SIZE 16 // tokens in one block of the KV cache

typedef uint16_t bf16;

typedef struct {
    int64_t first_row, num_rows;
    int64_t first_slot; // where the first row sits in the sequence's cache
    int64_t tree_start; // slots from here on hold tree nodes
    int64_t first_block, first_parent; // offsets into the batch's blocks and parents
} Sequence;

typedef struct {
    int64_t num_rows, num_logit_rows, num_sequences;
    const int64_t *tokens, *positions, *slot_mapping, *logit_rows, *blocks, *parents;
    const Sequence *sequences;
    float *scores; // attention's scratch space: for each thread, TILE_ROWS rows of score_stride
    int64_t score_stride;
    const int64_t *adapters; // each row's LoRA adapter, or NULL if all are the base model's
} Batch;

// As Activation in models/config.py.
typedef struct {
    float slope, cubic, limit, offset;
} Activation;

typedef struct Call Call;
typedef struct Layout Layout;
typedef void Kernel(const Call *, const Batch *);

// One recorded kernel call. Activations are fp32 rows, padded to a multiple of 32 columns.
struct Call {
    Kernel *kernel;
    const float *input, *other;
    float *output;
    const void *weights;
    const float *bias;
    void *staging; // the matrix product's rearranged input
    const Layout *layout; // of a matrix
    const int32_t *input_order; // for each of a matrix's weights in a column, the input that it multiplies, or -1
    bf16 *keys, *values;
    const void *details; // a record that only this kernel knows
    const int64_t *window_pages, *state_pages; // as in StateLayerCache
    int64_t input_width, other_width, output_width, first_column;
    int64_t depth; // the weights in one column of a matrix, with their padding
    int64_t logit_rows_only;
    int64_t num_heads, num_kv_heads, head_dim, rotated_dim, window, extent_size;
    float epsilon, scale, cap;
    Activation activation;
};

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
INLINE int64_t padded(int64_t width) { return divide_up(width, 32) * 32; }
INLINE int64_t count_rows(const Call *call, const Batch *batch) {
    return call->logit_rows_only ? batch->num_logit_rows : batch->num_rows;
}

// Runs task(call, batch, index, thread) for each index below count, and returns when all are done.
typedef void Task(const Call *, const Batch *, int64_t index, int thread);
void parallel_for(Task *task, const Call *call, const Batch *batch, int64_t count);
