// The two steps of a matrix product, for the kernels that choose their own matrices and rows.
#pragma once
#include "layout.h"

// As PackedMatrix in ../packing.py.
typedef struct {
    const char *weights;
    const float *bias;
    const Layout *layout;
    const int32_t *input_order;
    int64_t depth, in_features, out_features;
} Matrix;

// Staged input is [chunk][row], so that each sweep over a panel reads it front to back. Returns an offset in bytes.
INLINE int64_t find_staged(const Matrix *matrix, int64_t num_rows, int64_t start, int64_t row) {
    return (start / CHUNK_DEPTH * num_rows + row) * matrix->layout->staged_bytes;
}

INLINE int64_t count_panels(const Matrix *matrix) { return padded(matrix->out_features) / PANEL; }

// Rearranges one row's input, into its place among the `num_rows` of `staged`.
void stage_row(const Matrix *matrix, const float *input, char *staged, int64_t num_rows, int64_t row);

// Writes a panel's columns of all the output's rows. `next` is what to prefetch after the matrix's end, or NULL.
void multiply_panel(const Matrix *matrix, int64_t panel, const char *staged, int num_rows, float *output,
                    const char *next);
