// Gated DeltaNet. A task takes one key head of one sequence, from its latest saved state to its last tree node.
#include <math.h>

#include "delta_net.h"

#define L2_EPSILON 1e-6f

typedef struct {
    const Call *call;
    const DeltaNet *net;
    const Sequence *sequence;
    const int64_t *blocks, *parents;
    int64_t key_head;
} Walk;

INLINE bf16 *find_input(const Call *call, int64_t block, int64_t slot) {
    const DeltaNet *net = call->details;
    return net->inputs + (call->window_pages[block] * BLOCK_SIZE + slot % BLOCK_SIZE) * call->input_width;
}

static void store_input(const Call *call, const Batch *batch, int64_t row, int thread) {
    const int64_t slot = batch->slot_mapping[row], width = call->input_width;
    const float *source = call->input + row * padded(width);
    bf16 *destination = find_input(call, slot / BLOCK_SIZE, slot);
    for (int64_t index = 0; index < width; index++) destination[index] = to_bf16(source[index]);
}

INLINE int64_t find_previous(const Walk *walk, int64_t slot) {
    const int64_t tree_start = walk->sequence->tree_start;
    return slot < tree_start ? slot - 1 : tree_start + walk->parents[slot - tree_start];
}

// `history` has the token's input, then its ancestors'. The output is padded with zeros.
static void convolve(const DeltaNet *net, const bf16 **history, int64_t depth, int64_t first, int64_t width,
                     float *output) {
    const int64_t conv_width = 2 * net->num_key_heads * net->key_dim + net->num_value_heads * net->value_dim;
    const float *own_taps = net->taps + (net->num_taps - 1) * conv_width + first;
    for (int64_t index = 0; index < padded(width); index += LANES) {
        Floats sum = splat(0);
        for (int64_t age = 0; age < depth; age++) {
            const float *taps = own_taps - age * conv_width + index;
            const bf16 *inputs = history[age] + first + index;
            if (index + LANES <= width) sum = multiply_add(*(const Floats *)taps, load_bf16(inputs), sum);
            else for (int lane = 0; lane < width - index; lane++) sum[lane] += taps[lane] * from_bf16(inputs[lane]);
        }
        *(Floats *)(output + index) = sum * sigmoid(sum);
    }
}

static float dot(const float *left, const float *right, int64_t width) {
    Floats sums = splat(0);
    for (int64_t index = 0; index < width; index += LANES)
        sums = multiply_add(*(const Floats *)(left + index), *(const Floats *)(right + index), sums);
    return sum_lanes(sums);
}

static void set_length(float *vector, int64_t width, float length) {
    const float factor = length / sqrtf(dot(vector, vector, width) + L2_EPSILON);
    for (int64_t index = 0; index < width; index += LANES) *(Floats *)(vector + index) *= factor;
}

static void prepare(const Walk *walk, Step step, Token *token) {
    const DeltaNet *net = walk->net;
    const int64_t key_dim = net->key_dim, key_size = net->num_key_heads * key_dim, value_dim = net->value_dim;
    const bf16 *history[net->num_taps];
    int64_t depth = 0, slot = step.slot;
    do history[depth++] = find_input(walk->call, walk->blocks[slot / BLOCK_SIZE], slot);
    while (depth < net->num_taps && (slot = find_previous(walk, slot)) >= 0);

    const bool ends_block = step.slot < walk->sequence->tree_start && step.slot % BLOCK_SIZE == BLOCK_SIZE - 1;
    const int64_t page = ends_block ? walk->call->state_pages[walk->blocks[step.slot / BLOCK_SIZE]] : 0;
    token->saved = page < 0 ? net->states + (-1 - page) * net->num_value_heads * state_size(net) : NULL;
    token->step = step, token->is_read = step.slot >= walk->sequence->first_slot, token->overlap = 0;

    convolve(net, history, depth, key_size + walk->key_head * key_dim, key_dim, token->key);
    set_length(token->key, key_dim, 1);
    if (token->is_read) {
        convolve(net, history, depth, walk->key_head * key_dim, key_dim, token->query);
        set_length(token->query, key_dim, 1 / sqrtf(key_dim));
        token->overlap = dot(token->query, token->key, key_dim);
    }
    const bf16 *b = history[0] + 2 * key_size + net->num_value_heads * value_dim, *a = b + net->num_value_heads;
    for (int64_t member = 0, head = walk->key_head * group_size(net); member < group_size(net); member++, head++) {
        float *value = token->values + member * padded(value_dim);
        convolve(net, history, depth, 2 * key_size + head * value_dim, value_dim, value);
        const float time = from_bf16(a[head]) + net->step_biases[head];
        token->decays[member] = expf(-net->decay_rates[head] * (time > 20 ? time : log1pf(expf(time))));
        token->betas[member] = 1 / (1 + expf(-from_bf16(b[head])));
    }
}

static void write_output(const Walk *walk, const Token *token) {
    const DeltaNet *net = walk->net;
    const int64_t dim = net->value_dim, row = walk->sequence->first_row + token->step.slot - walk->sequence->first_slot;
    float *output = walk->call->output + row * padded(walk->call->output_width);
    output += walk->key_head * group_size(net) * dim;
    for (int64_t member = 0; member < group_size(net); member++, output += dim) {
        const float *read = token->reads + member * padded(dim);
        const float factor = 1 / sqrtf(dot(read, read, dim) / dim + walk->call->epsilon);
        for (int64_t index = 0; index < dim; index++) output[index] = read[index] * factor * net->norm[index];
    }
}

// A page of NULL stands for zeros.
static void load_slice(const DeltaNet *net, const float *page, int64_t head, int64_t column, float *slice) {
    const int64_t width = net->value_dim - column;
    if (!page || width < SLICE) memset(slice, 0, net->key_dim * SLICE * sizeof(float));
    for (int64_t row = 0; page && row < net->key_dim; row++)
        copy_columns(slice + row * SLICE, page + head * state_size(net) + row * net->value_dim + column, width);
}

// Returns the end of the token's memory.
static float *place_token(const DeltaNet *net, float *memory, Token *token) {
    const int64_t key_size = padded(net->key_dim), value_size = group_size(net) * padded(net->value_dim);
    token->query = memory, token->key = token->query + key_size;
    token->values = token->key + key_size, token->reads = token->values + value_size;
    token->decays = token->reads + value_size, token->betas = token->decays + group_size(net);
    return token->decays + padded(2 * group_size(net));
}

// Not inlined, so that none of its arithmetic moves past the change of the floating-point mode.
__attribute__((noinline)) static void walk_sequence(const Walk *walk, float *scratch) {
    const DeltaNet *net = walk->net;
    const int64_t first_slot = walk->sequence->first_slot, end_slot = first_slot + walk->sequence->num_rows;
    const int64_t tree_start = MIN(walk->sequence->tree_start, end_slot), group = group_size(net);
    int64_t block = MIN(first_slot, tree_start) / BLOCK_SIZE, page = 0;
    while (block > 0 && (page = walk->call->state_pages[walk->blocks[block - 1]]) <= 0) block--;
    const float *saved = page > 0 ? net->states + (page - 1) * net->num_value_heads * state_size(net) : NULL;

    Step nodes[end_slot - tree_start + 1];
    const int64_t start = block * BLOCK_SIZE, num_committed = tree_start - start;
    const int64_t num_steps =
        num_committed + order_nodes(walk->parents, end_slot - tree_start, first_slot - tree_start, tree_start, nodes);

    Token all[CHUNK_STEPS + 1], *tokens = all + 1; // the first is the last of the chunk before
    for (int index = 0; index <= CHUNK_STEPS; index++) scratch = place_token(net, scratch, &all[index]);
    // With a single chunk, every slice can use the same memory, which is then in the cache already.
    const int64_t slice_size = net->key_dim * SLICE, slice_stride = num_steps > CHUNK_STEPS ? slice_size : 0;
    const int64_t level_stride = slice_stride ? group * padded(net->value_dim) * net->key_dim : slice_size;
    for (int64_t done = 0; done < num_steps; done += CHUNK_STEPS) {
        const int count = MIN(CHUNK_STEPS, num_steps - done);
        for (int64_t index = done; index < done + count; index++) {
            Step step = index < num_committed ? (Step){start + index, 0, true} : nodes[index - num_committed];
            step.follows &= index > 0;
            prepare(walk, step, &tokens[index - done]);
        }
        float *levels = scratch;
        for (int64_t head = walk->key_head * group; head < (walk->key_head + 1) * group; head++)
            for (int64_t column = 0; column < net->value_dim; column += SLICE, levels += slice_stride) {
                if (!done) load_slice(net, saved, head, column, levels);
                run_slice(net, levels, level_stride, tokens, count, head, column);
            }
        for (int index = 0; index < count; index++)
            if (tokens[index].is_read) write_output(walk, &tokens[index]);
        const Token spare = all[0];
        all[0] = all[count], all[count] = spare;
    }
}

// Sequences vary fastest, so that each thread's range of tasks has its share of a long prompt.
static void run_key_head(const Call *call, const Batch *batch, int64_t task, int thread) {
    const DeltaNet *net = call->details;
    const Sequence *sequence = &batch->sequences[task % batch->num_sequences];
    if (!sequence->num_rows) return;
    const int64_t *blocks = batch->blocks + sequence->first_block, *parents = batch->parents + sequence->first_parent;
    const Walk walk = {call, net, sequence, blocks, parents, task / batch->num_sequences};
    const uint64_t mode = get_float_mode();
    set_float_mode(mode | FLUSH_DENORMALS); // a state that only decays passes through them, and they are slow
    walk_sequence(&walk, net->scratch + thread * net->scratch_stride);
    set_float_mode(mode);
}

EXPORT void delta_net(const Call *call, const Batch *batch) {
    const DeltaNet *net = call->details;
    parallel_for(store_input, call, batch, batch->num_rows);
    parallel_for(run_key_head, call, batch, batch->num_sequences * net->num_key_heads);
}
