// Formats with one float scale for each group. A unit is a group: its scales, then its codes. The inputs have a scale
// for each group too.
#include "codes.h"

typedef enum {
    FLOAT16,
    BF16,
    WITH_ZERO, // a float whose lowest byte is the group's own zero
} Scales;

typedef struct {
    int bits, group_size;
    Scales scales;
    int zero; // the code that stands for 0, unless each group has its own
    const uint8_t *table; // what each code is replaced with
} Format;

#define SCALE_BYTES(scales) (PANEL * ((scales) == WITH_ZERO ? 4 : 2))

// Twice each E2M1 value, plus 12. The stored scales are halved.
static const uint8_t e2m1_table[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

INLINE Floats load_scales(Format format, const char *unit, int half) {
    if (format.scales == WITH_ZERO) return (Floats)((*(const Words *)unit)[half] & ~0xff);
    return (format.scales == BF16 ? load_bf16 : load_float16)(unit + half * 2 * LANES);
}

INLINE Ints load_zeros(const char *unit, int half) { return (*(const Words *)unit)[half] & 0xff; }

INLINE void stage_input(Format format, const float *source, Input *input) {
    const int size = format.group_size;
    for (int group = 0; group < CHUNK_DEPTH / size; group++) {
        int8_t *values = input->values + group * size;
        input->scales[group] = round_to_int8(source + group * size, size, values);
        if (format.scales == WITH_ZERO)
            input->sums[group] = input->scales[group] * sum_values(values, size);
        else if (format.bits == 8)
            input->first_sums[group] = -QUAD_OFFSET * sum_values(values, size);
        else
            input->first_sums[group] = find_first_sum(values, size, format.zero);
    }
}

// The registers are full of integer sums. `volatile` keeps the compiler from copying the others to the stack and back.
INLINE void multiply_tile(int rows, Format format, Chunk *chunk, const Input *input, volatile Floats (*partial)[2]) {
    const bool is_narrow = HAS_NARROW_SUMS && format.bits < 8, has_zeros = format.scales == WITH_ZERO;
    const bool has_first_sums = !has_zeros && (format.bits < 8 || QUAD_OFFSET != 0);
    const bool widens_each_step = is_narrow && format.group_size > STEP_DEPTH;
    const char *unit = chunk->weights, *ahead = chunk->ahead, *next_input = (const char *)(input + rows);
    const int64_t ahead_step = chunk->ahead_step;
    for (int64_t group = 0, num_groups = chunk->depth / format.group_size; group < num_groups; group++) {
        const Words *words = (const Words *)(unit + SCALE_BYTES(format.scales));
        Ints sums[TILE_ROWS][2];
        volatile Ints totals[TILE_ROWS][2];
        EACH_ROW(row, rows) EACH_HALF(half) {
            sums[row][half] = (Ints){0} + (has_first_sums ? input[row].first_sums[group] : 0);
            if (widens_each_step) totals[row][half] = (Ints){0};
        }
        NOT_UNROLLED for (int step = 0; step < format.group_size; step += STEP_DEPTH, words += format.bits) {
            UNROLLED for (int quad = 0; quad < STEP_QUADS; quad++) {
                prefetch_for_quad(format.bits, quad, rows, &ahead, ahead_step, &next_input);
                Ints codes[2];
                EACH_HALF(half) {
                    codes[half] = unpack_quad(format.bits, words, quad, half);
                    if (format.table) codes[half] = look_up(format.table, codes[half]);
                    if (format.bits == 8) codes[half] = load_quads(codes[half]);
                }
                EACH_ROW(row, rows) {
                    const int32_t values = load_word(input[row].values + group * format.group_size + step + 4 * quad);
                    EACH_HALF(half) {
                        if (format.bits == 8) sums[row][half] = dot_quads(sums[row][half], codes[half], values);
                        else sums[row][half] = dot_codes(sums[row][half], codes[half], values);
                    }
                }
            }
            if (widens_each_step) EACH_ROW(row, rows) EACH_HALF(half) {
                totals[row][half] += scale_sum(sums[row][half], same_factors(1));
                sums[row][half] = (Ints){0};
            }
        }
        EACH_HALF(half) {
            const Floats scales = load_scales(format, unit, half);
            const int code_offset = format.bits == 8 ? 128 - QUAD_OFFSET : 0;
            const Floats offsets = scales * to_floats(code_offset - load_zeros(unit, half)); // if it has zeros
            EACH_ROW(row, rows) {
                Ints sum = widens_each_step ? totals[row][half] : sums[row][half];
                if (is_narrow && !widens_each_step) sum = scale_sum(sum, same_factors(1));
                Floats result = multiply_add(to_floats(sum), scales * input[row].scales[group], partial[row][half]);
                partial[row][half] = has_zeros ? multiply_add(offsets, splat(input[row].sums[group]), result) : result;
            }
        }
        unit = (const char *)words;
    }
    chunk->ahead = ahead;
}

INLINE void read_column(Format format, const char *unit, int column, float *values) {
    const int half = column / LANES, lane = column % LANES;
    const int zero = format.scales == WITH_ZERO ? load_zeros(unit, half)[lane] : format.zero;
    const float scale = load_scales(format, unit, half)[lane];
    NOT_UNROLLED for (int index = 0; index < format.group_size; index++) {
        const int code = unpack_code(format.bits, (const Words *)(unit + SCALE_BYTES(format.scales)), index, column);
        values[index] = scale * ((format.table ? format.table[code] : code) - zero);
    }
}

#define GROUPS(name, bits, size, scales, ...)                                                                          \
    QUANTIZED_LAYOUT(name, bits, size, SCALE_BYTES(scales), size, scales, __VA_ARGS__)

GROUPS(int8, 8, 64, BF16, 128)
GROUPS(q8_0, 8, 32, FLOAT16, 128)
GROUPS(q5_0, 5, 32, FLOAT16, 16)
GROUPS(q4_0, 4, 32, FLOAT16, 8)
GROUPS(mxfp4, 4, 32, BF16, 12, e2m1_table)
GROUPS(uint4_32, 4, 32, WITH_ZERO, 0)
GROUPS(uint4_128, 4, 128, WITH_ZERO, 0)
GROUPS(uint8_32, 8, 32, WITH_ZERO, 0)
GROUPS(uint8_128, 8, 128, WITH_ZERO, 0)
