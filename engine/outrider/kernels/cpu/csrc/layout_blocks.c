// GGUF's K formats, whose groups have small integers for scales. A unit is a block of CHUNK_DEPTH weights. The inputs
// have one scale for a block, so all of its products are summed as integers.
//
// With minimums, a unit is: float16 scales, float16 minimums, 8 group scales and 8 group minimums of 6 bits, codes.
// Without, it is: float16 scales, 16 group scales in int8, codes.
#include "codes.h"

typedef struct {
    int bits, group_size;
    bool has_mins;
    int zero;
} Format;

#define FLOAT_BYTES(has_mins) (PANEL * ((has_mins) ? 4 : 2))
#define HEADER_BYTES(has_mins) (FLOAT_BYTES(has_mins) + CODE_BYTES((has_mins) ? 6 : 8, 16))
#define DIGIT_BITS 6

INLINE Floats load_block_scales(const char *unit, int half) { return load_float16(unit + half * 2 * LANES); }
INLINE Floats load_block_mins(const char *unit, int half) { return load_block_scales(unit + 2 * PANEL, half); }

// Returns a quad of the 16 integers that scale the groups.
INLINE Ints unpack_group_scales(Format format, const char *unit, int index, int half) {
    return unpack_quad(format.has_mins ? 6 : 8, (const Words *)(unit + FLOAT_BYTES(format.has_mins)), index, half);
}

INLINE void stage_input(Format format, const float *source, Input *input) {
    input->scales[0] = round_to_int8(source, CHUNK_DEPTH, input->values);
    for (int group = 0; group < CHUNK_DEPTH / format.group_size; group++) {
        const int8_t *values = input->values + group * format.group_size;
        if (format.has_mins) { // in two digits, the sums can be multiplied as inputs are
            const int32_t sum = sum_values(values, format.group_size);
            input->digits[0][group] = sum & ((1 << DIGIT_BITS) - 1);
            input->digits[1][group] = sum >> DIGIT_BITS;
        } else {
            input->first_sums[group] = find_first_sum(values, format.group_size, format.zero);
        }
    }
}

// Returns the sum over the groups of each one's minimum times its inputs.
INLINE Ints sum_minimums(const Ints mins[2], const Input *input) {
    Ints total = {0};
    UNROLLED for (int digit = 0; digit < 2; digit++) {
        const int8_t *digits = input->digits[digit];
        const Ints sum = dot_codes(dot_codes((Ints){0}, mins[0], load_word(digits)), mins[1], load_word(digits + 4));
        total += scale_sum(sum, same_factors(1 << digit * DIGIT_BITS));
    }
    return total;
}

// A group's sums fill the registers. `volatile` keeps the compiler from copying the others to the stack and back.
INLINE void multiply_tile(int rows, Format format, Chunk *chunk, const Input *input, volatile Floats (*partial)[2]) {
    const char *unit = chunk->weights, *ahead = chunk->ahead, *next_input = (const char *)(input + rows);
    const int64_t ahead_step = chunk->ahead_step;
    // A narrow sum holds 8 quads of 4-bit codes, but only 4 of wider ones.
    const int quads_per_sum = HAS_NARROW_SUMS && format.bits > 4 ? 4 : format.group_size / 4;

    Ints factors[CHUNK_DEPTH / 16][2];
    UNROLLED for (int group = 0; group < CHUNK_DEPTH / format.group_size; group++) EACH_HALF(half)
        factors[group][half] = to_factors(unpack_group_scales(format, unit, group / 4, half), group % 4);
    volatile Ints totals[TILE_ROWS][2];
    EACH_ROW(row, rows) EACH_HALF(half) totals[row][half] = (Ints){0};

    const Words *words = (const Words *)(unit + HEADER_BYTES(format.has_mins));
    NOT_UNROLLED for (int64_t step = 0; step < CHUNK_DEPTH / STEP_DEPTH; step++, words += format.bits) {
        Ints sums[TILE_ROWS][2];
        UNROLLED for (int quad = 0; quad < STEP_QUADS; quad++) {
            const int64_t group = step * (STEP_DEPTH / format.group_size) + 4 * quad / format.group_size;
            prefetch_for_quad(format.bits, quad, rows, &ahead, ahead_step, &next_input);
            Ints codes[2];
            EACH_HALF(half) codes[half] = unpack_quad(format.bits, words, quad, half);
            EACH_ROW(row, rows) {
                const int32_t values = load_word(input[row].values + step * STEP_DEPTH + 4 * quad);
                EACH_HALF(half) {
                    if (quad % quads_per_sum == 0)
                        sums[row][half] = (Ints){0} + (format.has_mins ? 0 : input[row].first_sums[group]);
                    sums[row][half] = dot_codes(sums[row][half], codes[half], values);
                }
            }
            if ((quad + 1) % quads_per_sum == 0) EACH_ROW(row, rows) EACH_HALF(half)
                totals[row][half] += scale_sum(sums[row][half], factors[group][half]);
        }
    }
    chunk->ahead = ahead;

    EACH_HALF(half) {
        const Ints mins[2] = {unpack_group_scales(format, unit, 2, half), unpack_group_scales(format, unit, 3, half)};
        const Floats scales = load_block_scales(unit, half), offsets = -load_block_mins(unit, half);
        NOT_UNROLLED for (int row = 0; row < rows; row++) {
            Floats sum = to_floats(totals[row][half]) * scales;
            if (format.has_mins) sum = multiply_add(to_floats(sum_minimums(mins, input + row)), offsets, sum);
            partial[row][half] = multiply_add(sum, splat(input[row].scales[0]), partial[row][half]);
        }
    }
}

INLINE void read_column(Format format, const char *unit, int column, float *values) {
    const int half = column / LANES, lane = column % LANES;
    int8_t integers[16];
    for (int index = 0; index < 16; index++)
        integers[index] = unpack_group_scales(format, unit, index / 4, half)[lane] >> index % 4 * 8;
    const float scale = load_block_scales(unit, half)[lane], min = load_block_mins(unit, half)[lane];
    NOT_UNROLLED for (int index = 0; index < CHUNK_DEPTH; index++) {
        const int group = index / format.group_size;
        const int code = unpack_code(format.bits, (const Words *)(unit + HEADER_BYTES(format.has_mins)), index, column);
        values[index] = scale * integers[group] * (code - format.zero);
        if (format.has_mins) values[index] -= min * integers[8 + group];
    }
}

#define BLOCKS(name, bits, size, has_mins, zero)                                                                         \
    QUANTIZED_LAYOUT(name, bits, CHUNK_DEPTH, HEADER_BYTES(has_mins), size, has_mins, zero)

BLOCKS(q4_k, 4, 32, true, 0)
BLOCKS(q5_k, 5, 32, true, 0)
BLOCKS(q6_k, 6, 16, false, 32)
