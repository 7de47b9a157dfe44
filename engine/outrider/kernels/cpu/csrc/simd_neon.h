// The primitives of simd.h for Arm's NEON with dot products.
#pragma once
#include <arm_neon.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

#define TILE_ROWS 8 // two sums a row, in half of the registers: no instruction takes an operand from memory
#define HAS_NARROW_SUMS false
#define QUAD_OFFSET 0
#define BASELINE // a call and a comparison, for which later versions of Armv8 have no other instructions

static inline bool has_instructions(void) {
#ifdef __APPLE__
    int is_present = 0;
    size_t size = sizeof is_present;
    // Older systems than macOS 12 lack the name, but every Mac with an Arm CPU has the instructions.
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &is_present, &size, NULL, 0) != 0 || is_present;
#else
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
}

INLINE void pause_briefly(void) { __asm__ volatile("isb"); } // `yield` takes no time on most cores

#define FLUSH_DENORMALS (1 << 24)
INLINE uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
INLINE void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

INLINE Floats splat(float value) { return (Floats)vdupq_n_f32(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return (Floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats maximum(Floats a, Floats b) { return (Floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Floats load_float16(const void *source) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(source))); }
INLINE Floats load_bf16(const void *source) { return (Floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(source)), 16); }

INLINE Ints load_quads(Ints stored) { return stored ^ (int32_t)0x80808080; }
INLINE Ints dot_quads(Ints sum, Ints weights, int32_t quad) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)vdupq_n_s32(quad));
}

INLINE Ints dot_codes(Ints sum, Ints codes, int32_t quad) { return dot_quads(sum, codes, quad); }
INLINE Ints scale_sum(Ints sum, Ints factors) { return sum * factors; }
INLINE Ints to_factors(Ints quads, int byte) { return quads << (24 - 8 * byte) >> 24; }
INLINE Ints look_up(const uint8_t *table, Ints codes) { return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes); }
