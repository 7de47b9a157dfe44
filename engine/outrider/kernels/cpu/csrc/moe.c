// A mixture of experts. Each token chooses its experts, and the (token, expert) pairs are sorted by expert.
//
// The pairs then go through the experts in waves of whole experts, so each chosen expert's weights are read once, and
// the scratch space is no larger than a dense MLP's. A decoding step is one wave. A token's experts are summed in the
// order of their numbers, wherever the waves end.
#include <math.h>

#include "linear.h"

#define WAVE_PAIRS 512 // unless one expert has more

enum { GATE, UP, DOWN, NUM_PARTS };

// The call's details. ../moe.py writes them, and sizes the scratch space.
typedef struct {
    int64_t num_experts, top_k, renormalizes;
    int64_t staged_bytes; // enough for one row's input to any of the matrices
    Matrix experts[][NUM_PARTS];
} Mixture;

typedef struct {
    int32_t expert, pair;
    float weight;
} Choice;

typedef struct {
    int32_t token, expert;
} Pair;

// Tasks get a pointer to the first member.
typedef struct {
    Call call;
    const Mixture *mixture;
    Choice *choices; // [token][top_k]
    Pair *pairs;
    int32_t *starts; // each expert's first pair, then the number of pairs
    char *staged_tokens; // as the first expert's gate takes them
    // The rest is the current wave's.
    char *staged[2]; // the second is for an up projection that cannot use its gate's
    float *outputs[NUM_PARTS];
    int32_t first_pair, end_pair, num_used, used[WAVE_PAIRS]; // the experts that have pairs
} Work;

// One matrix, and all the rows that it multiplies.
typedef struct {
    const Matrix *matrix;
    char *staged;
    float *output;
    int num_rows;
} Product;

INLINE bool stages_alike(const Matrix *a, const Matrix *b) {
    return a->layout == b->layout && a->input_order == b->input_order && a->depth == b->depth;
}

INLINE Product find_product(const Work *work, int expert, int part) {
    const Matrix *parts = work->mixture->experts[expert];
    const int64_t first = work->starts[expert] - work->first_pair;
    char *staged = work->staged[part == UP && !stages_alike(parts + GATE, parts + UP)];
    return (Product){parts + part, staged + first * work->mixture->staged_bytes,
                     work->outputs[part] + first * padded(parts[part].out_features),
                     work->starts[expert + 1] - work->starts[expert]};
}

INLINE float exponential(float nonpositive) { return exp_nonpositive(splat(nonpositive))[0]; }

// Fills in the experts with the highest logits, best first. A NaN counts as highest, so that it reaches the output.
static void choose_experts(const Mixture *mixture, const float *logits, Choice *choices) {
    for (int expert = 0; expert < mixture->num_experts; expert++) {
        const float logit = isnan(logits[expert]) ? INFINITY : logits[expert];
        int rank = MIN(expert, mixture->top_k);
        for (; rank > 0 && logit > choices[rank - 1].weight; rank--)
            if (rank < mixture->top_k) choices[rank] = choices[rank - 1];
        if (rank < mixture->top_k) choices[rank] = (Choice){.expert = expert, .weight = logit};
    }
}

static void route_token(const Call *call, const Batch *batch, int64_t token, int thread) {
    const Work *work = (const Work *)call;
    const Mixture *mixture = work->mixture;
    const float *logits = call->other + token * padded(call->other_width), *scales = call->bias;
    Choice *choices = work->choices + token * mixture->top_k;
    choose_experts(mixture, logits, choices);

    const float peak = choices[0].weight;
    float total = 0;
    for (int index = 0; index < (mixture->renormalizes ? mixture->top_k : mixture->num_experts); index++)
        total += exponential(logits[mixture->renormalizes ? choices[index].expert : index] - peak);
    for (int rank = 0; rank < mixture->top_k; rank++) { // this sorts them by expert too
        Choice choice = choices[rank];
        choice.weight = exponential(choice.weight - peak) / total * (scales ? scales[choice.expert] : 1);
        int place = rank;
        for (; place > 0 && choices[place - 1].expert > choice.expert; place--) choices[place] = choices[place - 1];
        choices[place] = choice;
    }

    const float *input = call->input + token * padded(call->input_width);
    stage_row(&mixture->experts[0][GATE], input, work->staged_tokens + token * mixture->staged_bytes, 1, 0);
    memset(call->output + token * padded(call->output_width), 0, padded(call->output_width) * sizeof(float));
}

static void sort_pairs(const Work *work, int num_pairs) {
    const Mixture *mixture = work->mixture;
    memset(work->starts, 0, (mixture->num_experts + 1) * sizeof *work->starts);
    for (int index = 0; index < num_pairs; index++) work->starts[work->choices[index].expert]++;
    for (int expert = 0; expert < mixture->num_experts; expert++) work->starts[expert + 1] += work->starts[expert];
    for (int index = num_pairs - 1; index >= 0; index--) { // each expert's end moves down to its start
        Choice *choice = work->choices + index;
        choice->pair = --work->starts[choice->expert];
        work->pairs[choice->pair] = (Pair){index / mixture->top_k, choice->expert};
    }
}

static void gather_pair(const Call *call, const Batch *batch, int64_t index, int thread) {
    const Work *work = (const Work *)call;
    const Pair pair = work->pairs[work->first_pair + index];
    const int64_t row = work->first_pair + index - work->starts[pair.expert];
    const float *input = call->input + pair.token * padded(call->input_width);
    const char *staged = work->staged_tokens + pair.token * work->mixture->staged_bytes;
    for (int part = GATE; part <= UP; part++) {
        const Product product = find_product(work, pair.expert, part);
        const Matrix *matrix = product.matrix;
        if (part == UP && stages_alike(matrix, &work->mixture->experts[pair.expert][GATE])) break;
        if (stages_alike(matrix, &work->mixture->experts[0][GATE]))
            for (int64_t start = 0; start < matrix->depth; start += CHUNK_DEPTH)
                memcpy(product.staged + find_staged(matrix, product.num_rows, start, row),
                       staged + find_staged(matrix, 1, start, 0), matrix->layout->staged_bytes);
        else
            stage_row(matrix, input, product.staged, product.num_rows, row);
    }
}

// The tasks are the panels of these parts of each of the wave's experts, in the order that they lie in memory.
INLINE void multiply_parts(const Work *work, uint32_t task, int first_part, int num_parts) {
    const uint32_t num_panels = count_panels(&work->mixture->experts[0][first_part]);
    const int index = task / num_panels, next = index + 1;
    const Product product = find_product(work, work->used[index / num_parts], first_part + index % num_parts);
    const char *next_weights = NULL;
    if (next < work->num_used * num_parts)
        next_weights = work->mixture->experts[work->used[next / num_parts]][first_part + next % num_parts].weights;
    multiply_panel(product.matrix, task % num_panels, product.staged, product.num_rows, product.output, next_weights);
}

static void multiply_gate_and_up(const Call *call, const Batch *batch, int64_t task, int thread) {
    multiply_parts((const Work *)call, task, GATE, 2);
}

static void multiply_down(const Call *call, const Batch *batch, int64_t task, int thread) {
    multiply_parts((const Work *)call, task, DOWN, 1);
}

static void activate_pair(const Call *call, const Batch *batch, int64_t index, int thread) {
    const Work *work = (const Work *)call;
    const int expert = work->pairs[work->first_pair + index].expert;
    const Product down = find_product(work, expert, DOWN);
    const int64_t width = padded(down.matrix->in_features);
    Floats *gates = (Floats *)(work->outputs[GATE] + index * width);
    const Floats *ups = (const Floats *)(work->outputs[UP] + index * width);
    for (int64_t part = 0; part < width / LANES; part++)
        gates[part] = activate(gates[part], ups[part], &call->activation);
    stage_row(down.matrix, (float *)gates, down.staged, down.num_rows, work->first_pair + index - work->starts[expert]);
}

static void add_to_token(const Call *call, const Batch *batch, int64_t token, int thread) {
    const Work *work = (const Work *)call;
    const int64_t width = padded(call->output_width);
    Floats *sums = (Floats *)(call->output + token * width);
    for (int rank = 0; rank < work->mixture->top_k; rank++) {
        const Choice choice = work->choices[token * work->mixture->top_k + rank];
        if (choice.pair < work->first_pair || choice.pair >= work->end_pair) continue;
        const Floats *terms = (const Floats *)(work->outputs[DOWN] + (choice.pair - work->first_pair) * width);
        for (int64_t part = 0; part < width / LANES; part++)
            sums[part] = multiply_add(terms[part], splat(choice.weight), sums[part]);
    }
}

// Takes experts from `expert` on, and returns the first that it leaves.
static int begin_wave(Work *work, int expert) {
    work->first_pair = work->starts[expert], work->num_used = 0;
    for (; expert < work->mixture->num_experts; expert++) {
        if (work->num_used && work->starts[expert + 1] - work->first_pair > WAVE_PAIRS) break;
        if (work->starts[expert + 1] > work->starts[expert]) work->used[work->num_used++] = expert;
    }
    work->end_pair = work->starts[expert];
    return expert;
}

INLINE void *take(char **scratch, int64_t bytes) {
    char *start = *scratch;
    *scratch += divide_up(bytes, CACHE_LINE) * CACHE_LINE;
    return start;
}

// `other` is the router's logits, `bias` any scales of the experts, and `staging` the scratch space.
EXPORT void moe(const Call *call, const Batch *batch) {
    Work work = {.call = *call, .mixture = call->details};
    const Matrix *parts = work.mixture->experts[0];
    const int64_t num_tokens = count_rows(call, batch), num_pairs = num_tokens * work.mixture->top_k;
    const int64_t wave_pairs = MIN(num_pairs, MAX(num_tokens, WAVE_PAIRS));
    char *scratch = call->staging;
    work.choices = take(&scratch, num_pairs * sizeof(Choice));
    work.pairs = take(&scratch, num_pairs * sizeof(Pair));
    work.starts = take(&scratch, (work.mixture->num_experts + 1) * sizeof(int32_t));
    work.staged_tokens = take(&scratch, num_tokens * work.mixture->staged_bytes);
    for (int part = 0; part < NUM_PARTS; part++)
        work.outputs[part] = take(&scratch, wave_pairs * padded(parts[part].out_features) * sizeof(float));
    for (int index = 0; index < 2; index++)
        work.staged[index] = take(&scratch, wave_pairs * work.mixture->staged_bytes);

    parallel_for(route_token, &work.call, batch, num_tokens);
    sort_pairs(&work, num_pairs);
    for (int expert = 0; work.end_pair < num_pairs;) {
        expert = begin_wave(&work, expert);
        parallel_for(gather_pair, &work.call, batch, work.end_pair - work.first_pair);
        parallel_for(multiply_gate_and_up, &work.call, batch, work.num_used * 2 * count_panels(parts + GATE));
        parallel_for(activate_pair, &work.call, batch, work.end_pair - work.first_pair);
        parallel_for(multiply_down, &work.call, batch, work.num_used * count_panels(parts + DOWN));
        parallel_for(add_to_token, &work.call, batch, num_tokens);
    }
}
