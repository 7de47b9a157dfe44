// Gated DeltaNet's recurrence, with one sweep over the state for each token.
//
// A token's state is decay * before + key * change, so its output is decay * (query . before) + overlap * change, and
// it needs only the state before it. Its first child's sweep applies the update, and a leaf's is never applied.
#include "delta_net.h"

#define VECTORS (SLICE / LANES)
#define EACH_VECTOR(vector) UNROLLED for (int vector = 0; vector < VECTORS; vector++)

typedef struct {
    const Floats *before, *change;
    const float *key;
    Floats decay;
} Update;

INLINE Floats apply(const Update *update, Floats key, int64_t row, int vector) {
    return multiply_add(key, update->change[vector], update->decay * update->before[row * VECTORS + vector]);
}

// Multiplies the state before the token by its key and its query. The flags are constants.
INLINE void sweep(bool follows, bool is_read, int64_t key_dim, Update parent, Floats *state, const Token *token,
                  Floats *by_key, Floats *by_query) {
    const float *key = token->key, *query = token->query;
    Floats change[VECTORS];
    if (follows && !is_read) { // there are then registers to spare
        EACH_VECTOR(vector) change[vector] = parent.change[vector];
        parent.change = change;
    }
    EACH_VECTOR(vector) by_key[vector] = by_query[vector] = splat(0);
    for (int64_t row = 0; row < key_dim; row++) {
        const Floats own_key = splat(key[row]), own_query = splat(query[row]);
        const Floats parent_key = splat(follows ? parent.key[row] : 0);
        EACH_VECTOR(vector) {
            Floats *place = &state[row * VECTORS + vector];
            const Floats cell = follows ? *place = apply(&parent, parent_key, row, vector) : *place;
            by_key[vector] = multiply_add(own_key, cell, by_key[vector]);
            if (is_read) by_query[vector] = multiply_add(own_query, cell, by_query[vector]);
        }
    }
}

static void save(const DeltaNet *net, const Update *update, float *destination, int64_t width) {
    for (int64_t row = 0; row < net->key_dim; row++) {
        Floats cells[VECTORS];
        EACH_VECTOR(vector) cells[vector] = apply(update, splat(update->key[row]), row, vector);
        copy_columns(destination + row * net->value_dim, (const float *)cells, width);
    }
}

void run_slice(const DeltaNet *net, float *levels, int64_t level_stride, Token *tokens, int count, int64_t head,
               int64_t column) {
    const int64_t key_dim = net->key_dim, member = head % group_size(net);
    const int64_t offset = member * padded(net->value_dim) + column;
#define STATE_BEFORE(token) ((Floats *)(levels + (token)->step.level * level_stride))
#define UPDATE_OF(token)                                                                                               \
    (Update){STATE_BEFORE(token), (Floats *)((token)->values + offset), (token)->key, splat((token)->decays[member])}
    for (Token *token = tokens; token < tokens + count; token++) {
        Floats *state = STATE_BEFORE(token), by_key[VECTORS], by_query[VECTORS];
        if (!token->step.follows) sweep(false, true, key_dim, (Update){0}, state, token, by_key, by_query);
        else if (token->is_read) sweep(true, true, key_dim, UPDATE_OF(token - 1), state, token, by_key, by_query);
        else sweep(true, false, key_dim, UPDATE_OF(token - 1), state, token, by_key, by_query);
        Floats *values = (Floats *)(token->values + offset), *reads = (Floats *)(token->reads + offset);
        const float decay = token->decays[member], beta = token->betas[member];
        EACH_VECTOR(vector) {
            values[vector] = beta * (values[vector] - decay * by_key[vector]);
            reads[vector] = decay * by_query[vector] + token->overlap * values[vector];
        }
        if (token->saved)
            save(net, &UPDATE_OF(token), token->saved + head * state_size(net) + column, net->value_dim - column);
    }
}
