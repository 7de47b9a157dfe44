// What the matrix product needs to know of a format. ../layouts.py writes the weights in these layouts.
//
// A matrix is cut into panels of PANEL columns, which are its output features. A panel is a run of units, each of
// `unit_depth` weights of every column. Within a unit, each word or scale of a column lies beside the other columns'.
#pragma once
#include "simd.h"

#define CHUNK_DEPTH 256 // a multiple of every unit's depth
#define CACHE_LINE 64

// A panel's next weights, which all rows work on while they are in L1.
typedef struct {
    const char *weights;
    int64_t depth;
    const char *ahead; // the next address to prefetch
    int64_t ahead_step; // from one prefetch to the next
} Chunk;

struct Layout {
    int unit_depth, unit_bytes;
    int staged_bytes; // of one row's input to a chunk
    int prefetches; // that `multiply` makes for each unit
    // Rearranges CHUNK_DEPTH inputs of one row.
    void (*stage)(const float *input, void *staged);
    // Adds the chunk's products with the staged input of up to TILE_ROWS rows to their sums.
    void (*multiply)(int rows, Chunk *chunk, const void *staged, Floats (*sums)[2]);
    // Writes the values of one column of a unit.
    void (*read)(const char *unit, int column, float *values);
};

INLINE void prefetch_next(const char **ahead, int64_t step) {
    __builtin_prefetch(*ahead);
    *ahead += step;
    __asm__ volatile("" : "+r"(*ahead)); // or the compiler issues a loop's prefetches in one burst
}
