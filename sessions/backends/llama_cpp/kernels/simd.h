// The vector types, and all that differs between AVX2 and AVX-512. Arithmetic and comparisons use
// the compiler's vector operators.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define DO_NOT_UNROLL _Pragma("GCC unroll 1")

constexpr int LANES = VECTOR_BITS / 32;
constexpr int CACHE_LINE = 64;

using Half = uint16_t;  // The bits of an F16 number.
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using Halves = Half __attribute__((vector_size(2 * LANES)));

template <class Vector>
INLINE Vector load(const void* from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
    memcpy(to, &vector, sizeof vector);
}

#if VECTOR_BITS == 256

using Register = __m256i;
constexpr int REGISTERS = 16;
#define INTRINSIC(name) _mm256_##name

INLINE Floats to_floats(Halves halves) { return (Floats)_mm256_cvtph_ps((__m128i)halves); }

INLINE bool any_greater(Floats a, Floats b) { return _mm256_movemask_ps((__m256)(a > b)); }

// Adds the two products of each pair of `a` and `b` to that pair's lane of `sum`.
INLINE Ints add_products(Ints sum, Shorts a, Shorts b) {
    sum += (Ints)_mm256_madd_epi16((Register)a, (Register)b);
    asm("" : "+x"(sum));  // Or GCC reorders a chain of these sums, and runs out of registers.
    return sum;
}

// Joins 16 bytes from each of the addresses `part(0)`, `part(1)`, ...
template <class Address>
INLINE Register join(Address part) {
    return _mm256_set_m128i(load<__m128i>(part(1)), load<__m128i>(part(0)));
}

#elif VECTOR_BITS == 512

using Register = __m512i;
constexpr int REGISTERS = 32;
#define INTRINSIC(name) _mm512_##name

INLINE Floats to_floats(Halves halves) { return (Floats)_mm512_cvtph_ps((__m256i)halves); }

INLINE bool any_greater(Floats a, Floats b) {
    return _mm512_cmp_ps_mask((__m512)a, (__m512)b, _CMP_GT_OQ);
}

INLINE Ints add_products(Ints sum, Shorts a, Shorts b) {
    return (Ints)_mm512_dpwssd_epi32((Register)sum, (Register)a, (Register)b);
}

template <class Address>
INLINE Register join(Address part) {
    Register all = _mm512_castsi128_si512(load<__m128i>(part(0)));
    all = _mm512_inserti32x4(all, load<__m128i>(part(1)), 1);
    all = _mm512_inserti32x4(all, load<__m128i>(part(2)), 2);
    return _mm512_inserti32x4(all, load<__m128i>(part(3)), 3);
}

#endif

INLINE Floats broadcast(float value) { return (Floats)INTRINSIC(set1_ps)(value); }

INLINE Shorts broadcast_pair(const int16_t* pair) {
    return (Shorts)INTRINSIC(set1_epi32)(load<int32_t>(pair));
}

INLINE Floats load_floats(const float* from) { return load<Floats>(from); }
INLINE Floats load_floats(const Half* from) { return to_floats(load<Halves>(from)); }
INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

INLINE float max_of_lanes(Floats vector) {
    float most = vector[0];
    for (int lane = 1; lane < LANES; lane++) most = vector[lane] > most ? vector[lane] : most;
    return most;
}

INLINE float sum_of_lanes(Floats vector) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += vector[lane];
    return sum;
}

// Adding this to a small float rounds it to an integer, which is then in the sum's low bits.
constexpr float ROUNDER = 0x1.8p23f;

// 2^x for x < 128, with a relative error of 3e-6. Below 2^-64 it is 0, as subnormals are slow.
INLINE Floats power_of_2(Floats x) {
    Floats rounded = x + ROUNDER;
    Floats f = x - (rounded - ROUNDER);
    Floats power = (((0.00957010f * f + 0.05591786f) * f + 0.24024745f) * f + 0.69312181f) * f;
    power = (Floats)((Bits)(power + 0.99999926f) + ((Bits)rounded << 23));
    return x < -64 ? Floats{} : power;
}

// Reads 16 bytes at each of `row(0)`, `row(1)`, ..., as N elements of 16 or 32 bits. Column i gets
// element i of as many rows as fit into a register.
template <int N, class Address>
INLINE void transpose(Address row, Register (&columns)[N]) {
    static_assert(N == 8 || N == 4);
    UNROLL for (int i = 0; i < N; i++) columns[i] = join([&](int j) { return row(i + N * j); });
    UNROLL for (int round = 1; round < N; round *= 2) {
        Register mixed[N];
        UNROLL for (int i = 0; i < N / 2; i++) {
            Register a = columns[i], b = columns[i + N / 2];
            if constexpr (N == 8) {
                mixed[2 * i] = INTRINSIC(unpacklo_epi16)(a, b);
                mixed[2 * i + 1] = INTRINSIC(unpackhi_epi16)(a, b);
            } else {
                mixed[2 * i] = INTRINSIC(unpacklo_epi32)(a, b);
                mixed[2 * i + 1] = INTRINSIC(unpackhi_epi32)(a, b);
            }
        }
        UNROLL for (int i = 0; i < N; i++) columns[i] = mixed[i];
    }
}

INLINE void prefetch(const char* from, int bytes) {
    for (int at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(from + at);
}
