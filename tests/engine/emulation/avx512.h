// Comes before each source file, and gives it SIMDe's AVX-512 intrinsics, which run on any CPU.
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE // a copy in each row of each tile would take minutes to compile
#include <immintrin.h> // first, so that the aliases do not rename what it declares

#ifdef __clang__
#define __mmask64 EmulatedMask64 // SIMDe declares it again, as another type
#include <simde/x86/avx512.h>
#else
#pragma GCC push_options
#pragma GCC optimize("O2") // the rest is compiled with -Og
#include <simde/x86/avx512.h>
#pragma GCC pop_options
#endif

#define EMULATED
#define __AVX512F__
#ifdef WITH_BF16
#define __AVX512BF16__
#endif
