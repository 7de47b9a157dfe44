// The primitives of simd.h that AVX2 and AVX-512 share.
#pragma once
#include <cpuid.h>
#include <immintrin.h>

#define BASELINE __attribute__((target("no-avx")))

// The builtin also checks that the system saves the wider registers.
BASELINE static inline bool has_instructions(void) {
    __builtin_cpu_init();
#ifdef __AVX512BF16__
    if (!__builtin_cpu_supports("avx512bf16")) return false;
#endif
#ifdef __AVX512F__
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
#else
    unsigned eax, ebx, ecx, edx;
    __cpuid(1, eax, ebx, ecx, edx); // only recent versions of clang take "f16c" for the builtin
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
#endif
}

INLINE void pause_briefly(void) { _mm_pause(); }

#define FLUSH_DENORMALS 0x8040 // among results, and among operands
INLINE uint64_t get_float_mode(void) {
    uint32_t mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}
INLINE void set_float_mode(uint32_t mode) { __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
