// The records of Gated DeltaNet, which ../../reference/delta_net.py defines.
//
// A step is one token of one key head, with the group of value heads that use it. Prompts, replayed tokens and tree
// nodes all take the same arithmetic, so a token's bits depend only on the inputs along its path.
#pragma once
#include "simd.h"

#define SLICE 32 // columns of a state that are swept together: with 128 rows, they stay in the first-level cache
#define CHUNK_STEPS 32 // that are prepared at once

// A call's details. ../delta_net.py writes them in this order.
typedef struct {
    int64_t num_key_heads, num_value_heads, key_dim, value_dim, num_taps;
    const float *taps, *decay_rates, *step_biases, *norm;
    bf16 *inputs;
    float *states;
    float *scratch;
    int64_t scratch_stride; // from one thread's to the next
} DeltaNet;

typedef struct {
    int64_t slot;
    int level; // which of the kept states is its parent's
    bool follows; // whether the step before it is its parent, whose update is then still to be applied
} Step;

// A step with its inputs convolved. Every vector is padded with zeros.
typedef struct {
    Step step;
    bool is_read; // false if an earlier pass computed it
    float *saved; // the page that gets the state after it, if any
    float *query, *key, overlap; // overlap is their dot product
    // For each value head of the group. A sweep replaces the value by what the update multiplies the key with.
    float *values, *reads, *decays, *betas;
} Token;

// Takes so many tree nodes, and lists the new ones with their ancestors. Returns the number of steps.
int64_t order_nodes(const int64_t *parents, int64_t count, int64_t first_new, int64_t tree_start, Step *steps);

// Takes one slice of a value head's state through the tokens. Each level holds a state, as [key_dim][SLICE].
// If the first token follows its parent, that is tokens[-1].
void run_slice(const DeltaNet *net, float *levels, int64_t level_stride, Token *tokens, int count, int64_t head,
               int64_t column);

INLINE int64_t group_size(const DeltaNet *net) { return net->num_value_heads / net->num_key_heads; }
INLINE int64_t state_size(const DeltaNet *net) { return net->key_dim * net->value_dim; }

// Copies a row of a slice. The usual width is a constant, so that the copy is inlined.
INLINE void copy_columns(float *destination, const float *source, int64_t width) {
    if (width >= SLICE) memcpy(destination, source, SLICE * sizeof(float));
    else memcpy(destination, source, width * sizeof(float));
}
