// The small operations, each on one token's row of activations at a time.
#include <math.h>

#include "simd.h"

#define ROWWISE(name)                                                                                                  \
    INLINE void name##_row(const Call *, const Batch *, int64_t row, const float *input, float *output);               \
    static void name##_task(const Call *call, const Batch *batch, int64_t row, int thread) {                           \
        name##_row(call, batch, row, call->input + row * padded(call->input_width),                                    \
                   call->output + row * padded(call->output_width));                                                   \
    }                                                                                                                  \
    EXPORT void name(const Call *call, const Batch *batch) {                                                           \
        parallel_for(name##_task, call, batch, count_rows(call, batch));                                               \
    }                                                                                                                  \
    INLINE void name##_row(const Call *call, const Batch *batch, int64_t row, const float *input, float *output)

static void normalize(const float *input, const float *weight, float *output, int64_t width, float epsilon) {
    Floats squares = splat(0);
    int64_t index = 0;
    for (; index + LANES <= width; index += LANES)
        squares = multiply_add(*(const Floats *)(input + index), *(const Floats *)(input + index), squares);
    float sum = sum_lanes(squares);
    for (; index < width; index++) sum += input[index] * input[index];
    float scale = 1 / sqrtf(sum / width + epsilon);
    for (index = 0; index < width; index++) output[index] = input[index] * scale * weight[index];
}

static void read_hidden(const Call *call, int64_t slot, float *output) {
    const bf16 *source = (const bf16 *)call->weights + slot * call->output_width;
    for (int64_t index = 0; index < call->output_width; index++) output[index] = from_bf16(source[index]);
}

ROWWISE(load_hidden) { read_hidden(call, batch->slot_mapping[row], output); }

ROWWISE(gather_hidden) { read_hidden(call, batch->tokens[row], output); }

ROWWISE(store_hidden) {
    bf16 *destination = call->values + batch->slot_mapping[row] * call->input_width;
    for (int64_t index = 0; index < call->input_width; index++) destination[index] = to_bf16(input[index]);
}

ROWWISE(concat) {
    memcpy(output, input, call->input_width * sizeof(float));
    memcpy(output + call->input_width, call->other + row * padded(call->other_width), call->other_width * sizeof(float));
}

ROWWISE(select_logit_rows) {
    memcpy(output, call->input + batch->logit_rows[row] * padded(call->input_width), call->input_width * sizeof(float));
}

ROWWISE(add) {
    const float *other = call->other + row * padded(call->input_width);
    for (int64_t index = 0; index < call->input_width; index++) output[index] = input[index] + other[index];
}

ROWWISE(scale) {
    for (int64_t index = 0; index < call->input_width; index++) output[index] = input[index] * call->scale;
}

ROWWISE(rms_norm) { normalize(input, call->weights, output, call->input_width, call->epsilon); }

// The input is the gate followed by the up projection. Lanes past the width land in the row's padding.
ROWWISE(gated) {
    for (int64_t index = 0; index < call->output_width; index += LANES) {
        Floats gate = *(const Floats *)(input + index), up = *(const Floats *)(input + call->output_width + index);
        *(Floats *)(output + index) = activate(gate, up, &call->activation);
    }
}

ROWWISE(sigmoid_gate) {
    const float *gates = call->other + row * padded(call->other_width);
    for (int64_t index = 0; index < call->output_width; index += LANES) {
        Floats gate = call->other_width == 1 ? splat(*gates) : *(const Floats *)(gates + index);
        *(Floats *)(output + index) = *(const Floats *)(input + index) * sigmoid(gate);
    }
}

ROWWISE(soft_cap) {
    for (int64_t index = 0; index < call->output_width; index += LANES)
        *(Floats *)(output + index) = cap_softly(*(const Floats *)(input + index), call->cap);
}

ROWWISE(columns) { memcpy(output, input + call->first_column, call->output_width * sizeof(float)); }

// These three work in place, on the first num_heads heads of a row of queries, keys and values.

ROWWISE(norm_heads) {
    int64_t dim = call->head_dim;
    for (int64_t start = 0; start < call->num_heads * dim; start += dim)
        normalize(output + start, (const float *)call->weights + start, output + start, dim, call->epsilon);
}

// The table holds each position's cosines, then its sines.
ROWWISE(rope) {
    int64_t half = call->rotated_dim / 2;
    const float *cosines = (const float *)call->weights + batch->positions[row] * 2 * half, *sines = cosines + half;
    for (int64_t head = 0; head < call->num_heads; head++) {
        float *restrict low = output + head * call->head_dim, *restrict high = low + half;
        for (int64_t index = 0; index < half; index++) {
            float a = low[index], b = high[index];
            low[index] = a * cosines[index] - b * sines[index];
            high[index] = b * cosines[index] + a * sines[index];
        }
    }
}

ROWWISE(scale_by_position) {
    float factor = ((const float *)call->weights)[batch->positions[row]];
    for (int64_t index = 0; index < call->num_heads * call->head_dim; index++) output[index] *= factor;
}
