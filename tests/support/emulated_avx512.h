// Included before the kernels' sources, this replaces AVX-512 intrinsics with SIMDe's emulation.
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/insert.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>

// SIMDe 0.7 lacks this one.
inline simde__m512 emulated_cvtph_ps(__m256i halves) {
    simde__m512 floats;
    for (int i = 0; i < 16; i++) floats[i] = _cvtsh_ss(((__v16hu)halves)[i]);
    return floats;
}
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps emulated_cvtph_ps
