// Vectors of the width that this file is compiled for.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace foredraft {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// Whether the CPU multiplies pairs of bfloat16 numbers, at twice the speed of floats.
#if defined(__AVX512BF16__)
constexpr bool kPairProducts = true;
#else
constexpr bool kPairProducts = false;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = __builtin_inff();
// Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
constexpr float kRounder = 12582912.f;

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }

template <typename Vector = Floats>
INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
INLINE void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Stops the compiler from hoisting later loads, which would spill a tile's sums.
INLINE void keep_order() { asm volatile("" ::: "memory"); }

// Subtracting zero changes no value, so this compiles to a broadcast.
INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum += a * b. A tile on AVX2 needs every register, and the compiler would copy sums about and spill them.
INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b) : "memory");
#else
  sum = multiply_add(a, b, sum);
#endif
}

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

INLINE Floats low_half(Words pairs) { return Floats(pairs << 16); }
INLINE Floats high_half(Words pairs) { return Floats(pairs & 0xffff0000u); }

// Reads kLanes signed bytes.
INLINE Floats widen_bytes(const char* from) {
#if defined(__AVX512F__)
  const Ints wide = Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  const Ints wide = Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  const Ints wide = Ints((load<uint32_t>(from) + Words{}) * Words{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
#endif
  return __builtin_convertvector(wide, Floats);
}

// The largest magnitude. It reads whole vectors.
INLINE float peak_of(const float* values, int count) {
  // Magnitudes are ordered as their bits are.
  Ints peaks{};
  for (int at = 0; at < count; at += kLanes) {
    const Ints sizes = load<Ints>(values + at) & 0x7fffffff;
    peaks = sizes > peaks ? sizes : peaks;
  }
  int peak = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) peak = larger(peak, peaks[lane]);
  return __builtin_bit_cast(float, peak);
}

// Rounds to nearest, ties to even.
INLINE uint32_t to_bfloat16(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

INLINE uint32_t to_pair(float low, float high) { return to_bfloat16(low) | to_bfloat16(high) << 16; }

INLINE float sum_lanes(Floats vector) {
  float lanes[kLanes];
  store(lanes, vector);
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    UNROLL for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

// exp(x) = 2^n * exp(r), with a Taylor series for the small r. Exactly 0 below -87.
INLINE Floats exponential(Floats x) {
  const Ints vanishes = x < -87.f;
  x = vanishes ? splat(-87.f) : x > 88.f ? splat(88.f) : x;
  const Floats rounder = splat(kRounder);
  const Floats shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Floats n = shifted - rounder;
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  UNROLL for (int term = 0; term < 7; ++term) series = multiply_add(series, r, splat(kTerms[term]));
  return vanishes ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

}  // namespace
}  // namespace foredraft
