// Paged attention under a tree mask. A tile of queries shares one read of its sequence's cache.
//
// The cache is [extent][layer][KV head][EXTENT_BLOCKS]: one head's blocks lie together, yet a cache that is mostly
// empty touches few pages. Within a block, keys are [head_dim / 2][BLOCK_SIZE][2] and values [panel][BLOCK_SIZE][PANEL].
// If the call has window_pages, they map each block to the page that stands in for it. A block before the window has none.
//
// A tree node gets the very bits that it would get had its path been decoded token by token: each score has a lane
// to itself; the softmax runs on the path laid out by position; and values are summed in slot order, in which a
// parent precedes its children and a masked slot adds exactly zero.
#include <math.h>

#include "simd.h"

#define MAX_HEAD_DIM 512
#define EXTENT_BLOCKS 32
#define BLOCKS_AHEAD 3

typedef struct {
    const Call *call;
    const int64_t *blocks;
    int64_t first_block, end_slot; // the part of the cache that any of the tile's queries sees
    const bf16 *keys, *values; // of the tile's KV head
    float *scores; // [query][slot], which become the weights of the values
    int64_t score_stride;
    Operand queries[TILE_ROWS][MAX_HEAD_DIM];
    float *outputs[TILE_ROWS];
    float totals[TILE_ROWS];
} Tile;

INLINE int64_t block_size(const Call *call) { return BLOCK_SIZE * padded(call->head_dim); }
INLINE int64_t head_offset(const Call *call, int64_t head) { return head * EXTENT_BLOCKS * block_size(call); }
INLINE int64_t block_offset(const Call *call, uint64_t block) {
    if (call->window_pages) block = call->window_pages[block];
    return block / EXTENT_BLOCKS * call->extent_size + block % EXTENT_BLOCKS * block_size(call);
}

static void store_head(const Call *call, const Batch *batch, int64_t head, int thread) {
    int64_t dim = call->head_dim;
    for (int64_t row = 0; row < batch->num_rows; row++) {
        const float *key = call->input + row * padded(call->input_width) + (call->num_heads + head) * dim;
        const float *value = key + call->num_kv_heads * dim;
        int64_t block = batch->slot_mapping[row] / BLOCK_SIZE, slot = batch->slot_mapping[row] % BLOCK_SIZE;
        int64_t offset = head_offset(call, head) + block_offset(call, block);
        bf16 *keys = call->keys + offset + 2 * slot, *values = call->values + offset + PANEL * slot;
        for (int64_t index = 0; index < dim; index += 2) {
            keys[index * BLOCK_SIZE] = to_bf16(key[index]);
            keys[index * BLOCK_SIZE + 1] = to_bf16(key[index + 1]);
        }
        for (int64_t start = 0; start < dim; start += PANEL)
            for (int64_t index = 0; index < MIN(PANEL, dim - start); index++)
                values[start * BLOCK_SIZE + index] = to_bf16(value[start + index]);
    }
}

INLINE const bf16 *find_block(const Tile *tile, const bf16 *cache, int64_t index) {
    return cache + block_offset(tile->call, tile->blocks[MIN(index, (tile->end_slot - 1) / BLOCK_SIZE)]);
}

INLINE void score_keys(int rows, Tile *tile) {
    const int64_t dim = tile->call->head_dim;
    for (int64_t slot = tile->first_block * BLOCK_SIZE; slot < tile->end_slot; slot += LANES) {
        const bf16 *keys = find_block(tile, tile->keys, slot / BLOCK_SIZE) + slot % BLOCK_SIZE * 2;
        const bf16 *ahead = find_block(tile, tile->keys, slot / BLOCK_SIZE + BLOCKS_AHEAD);
        Floats sums[TILE_ROWS];
        EACH_ROW(row, rows) sums[row] = splat(0);
        for (int64_t index = 0; index < dim; index += 2) {
            __builtin_prefetch(ahead + index * BLOCK_SIZE, 0, 2);
            EACH_PART(part) {
                Pairs pairs = load_pairs(keys + index * BLOCK_SIZE, part);
                EACH_ROW(row, rows) sums[row] = dot_pairs(sums[row], pairs, &tile->queries[row][index + part]);
            }
        }
        EACH_ROW(row, rows) *(Floats *)(tile->scores + row * tile->score_stride + slot) = sums[row];
    }
}

INLINE void sum_values(int rows, Tile *tile, int64_t start) {
    Floats even[TILE_ROWS], odd[TILE_ROWS];
    EACH_ROW(row, rows) even[row] = odd[row] = splat(0);
    const int64_t stride = tile->score_stride;
    for (int64_t block = tile->first_block; block * BLOCK_SIZE < tile->end_slot; block++) {
        const bf16 *values = find_block(tile, tile->values, block) + start * BLOCK_SIZE;
        const bf16 *ahead = find_block(tile, tile->values, block + 2 * BLOCKS_AHEAD) + start * BLOCK_SIZE;
        const float *weights = tile->scores + block * BLOCK_SIZE;
        for (int64_t slot = 0, end = MIN(BLOCK_SIZE, tile->end_slot - block * BLOCK_SIZE); slot < end; slot++) {
            __builtin_prefetch(ahead + slot * PANEL, 0, 2);
            Ints pairs = *(const Ints *)(values + slot * PANEL);
            EACH_ROW(row, rows) {
                Floats weight = splat(weights[row * stride + slot]);
                even[row] = multiply_add(weight, even_halves(pairs), even[row]);
                odd[row] = multiply_add(weight, odd_halves(pairs), odd[row]);
            }
        }
    }
    EACH_ROW(row, rows) {
        Floats halves[2] = {even[row] / tile->totals[row], odd[row] / tile->totals[row]};
        for (int index = 0; index < MIN(PANEL, tile->call->head_dim - start); index++)
            tile->outputs[row][start + index] = halves[index % 2][index / 2];
    }
}

// Turns scores[start, end) into unnormalised weights, zero outside [first, last], and returns their sum with any sink's.
static float softmax(const Call *call, int64_t head, float *scores, int64_t start, int64_t first, int64_t last,
                     int64_t end) {
    const float scale = call->scale;
    if (call->cap)
        for (int64_t slot = start; slot < end; slot += LANES)
            *(Floats *)(scores + slot) = cap_softly(*(Floats *)(scores + slot), call->cap / scale);
    for (int64_t slot = start; slot < first; slot++) scores[slot] = -INFINITY;
    for (int64_t slot = last + 1; slot < divide_up(end, LANES) * LANES; slot++) scores[slot] = -INFINITY;
    Floats peaks = splat(-INFINITY), sums = splat(0);
    for (int64_t slot = start; slot < end; slot += LANES) peaks = maximum(peaks, *(Floats *)(scores + slot));
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = MAX(peak, peaks[lane]);
    for (int64_t slot = start; slot < end; slot += LANES)
        sums += *(Floats *)(scores + slot) = exp_nonpositive((*(Floats *)(scores + slot) - peak) * scale);
    return sum_lanes(sums) + (call->bias ? expf(call->bias[head] - peak * scale) : 0);
}

INLINE int64_t first_visible(const Call *call, int64_t position) {
    return call->window ? MAX(0, position - call->window + 1) : 0;
}

static float weigh_scores(const Tile *tile, float *scores, const Batch *batch, const Sequence *sequence, int64_t row,
                          int64_t head) {
    int64_t position = batch->positions[sequence->first_row + row];
    int64_t depth = MAX(0, position - sequence->tree_start + 1), path[depth + 1];
    for (int64_t level = depth - 1, node = sequence->first_slot + row - sequence->tree_start; level >= 0; level--) {
        path[level] = node;
        node = batch->parents[sequence->first_parent + node];
    }
    float *tree = scores + sequence->tree_start;
    int64_t first = first_visible(tile->call, position);
    for (int64_t level = 0; level < depth; level++) tree[level] = tree[path[level]];
    float total = softmax(tile->call, head, scores, tile->first_block * BLOCK_SIZE, first, position, tile->end_slot);
    for (int64_t level = depth - 1; level >= 0; level--) {
        float weight = sequence->tree_start + level < first ? 0 : tree[level];
        tree[level] = 0;
        tree[path[level]] = weight;
    }
    return total;
}

// A query is one head of one row; those that share a KV head are numbered row by row.
static void attend_tile(const Call *call, const Batch *batch, const Sequence *sequence, int64_t kv_head,
                        int64_t first_query, int count, int thread) {
    int64_t group = call->num_heads / call->num_kv_heads, dim = call->head_dim;
    Tile tile;
    tile.call = call;
    tile.blocks = batch->blocks + sequence->first_block;
    tile.end_slot = sequence->first_slot + (first_query + count - 1) / group + 1;
    tile.first_block = tile.end_slot / BLOCK_SIZE;
    tile.keys = call->keys + head_offset(call, kv_head);
    tile.values = call->values + head_offset(call, kv_head);
    tile.score_stride = batch->score_stride;
    tile.scores = batch->scores + thread * TILE_ROWS * batch->score_stride;
    for (int query = 0; query < count; query++) {
        int64_t row = sequence->first_row + (first_query + query) / group;
        int64_t column = (kv_head * group + (first_query + query) % group) * dim;
        const float *source = call->input + row * padded(call->input_width) + column;
        for (int64_t index = 0; index < dim; index++) tile.queries[query][index] = to_operand(source[index]);
        tile.outputs[query] = call->output + row * padded(call->output_width) + column;
        tile.first_block = MIN(tile.first_block, first_visible(call, batch->positions[row]) / BLOCK_SIZE);
    }
    WITH_CONSTANT_ROWS(count, score_keys, &tile)
    for (int query = 0; query < count; query++) {
        float *scores = tile.scores + query * tile.score_stride;
        int64_t row = (first_query + query) / group, head = kv_head * group + (first_query + query) % group;
        tile.totals[query] = weigh_scores(&tile, scores, batch, sequence, row, head);
    }
    for (int64_t start = 0; start < dim; start += PANEL) WITH_CONSTANT_ROWS(count, sum_values, &tile, start)
}

INLINE int64_t count_queries(const Call *call, const Sequence *sequence) {
    return sequence->num_rows * (call->num_heads / call->num_kv_heads);
}

static int64_t count_tiles_per_head(const Call *call, const Batch *batch) {
    int64_t count = 0;
    for (int64_t index = 0; index < batch->num_sequences; index++)
        count += divide_up(count_queries(call, &batch->sequences[index]), TILE_ROWS);
    return count;
}

static void attend(const Call *call, const Batch *batch, int64_t task, int thread) {
    int64_t tiles_per_head = count_tiles_per_head(call, batch), tile = task % tiles_per_head;
    for (const Sequence *sequence = batch->sequences;; sequence++) {
        int64_t queries = count_queries(call, sequence), tiles = divide_up(queries, TILE_ROWS);
        if (tile < tiles) {
            int64_t first = queries * tile / tiles, end = queries * (tile + 1) / tiles;
            return attend_tile(call, batch, sequence, task / tiles_per_head, first, end - first, thread);
        }
        tile -= tiles;
    }
}

// Stores the rows' keys and values, unless they have only queries, and then attends. The call's bias is the sinks.
EXPORT void attention(const Call *call, const Batch *batch) {
    if (call->input_width > call->output_width) parallel_for(store_head, call, batch, call->num_kv_heads);
    parallel_for(attend, call, batch, call->num_kv_heads * count_tiles_per_head(call, batch));
}
