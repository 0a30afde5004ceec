// The AVX-512 intrinsics that the kernels use, lane by lane, so that their logic can be tested on any x86 CPU with
// AVX2. The build option EMULATE_AVX512 puts this file ahead of the compiler's.
#pragma once

#include <cstdint>

#define EMULATED static __attribute__((noinline, unused))
#define EACH_LANE for (int lane = 0; lane < 16; ++lane)
// The one statement that this drops asks for a 512-bit register.
#define asm(...)

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m256bh = uint16_t __attribute__((vector_size(32)));
using __m128i = int8_t __attribute__((vector_size(16)));

EMULATED __m512i _mm512_set1_epi32(int value) { return value + __m512i{}; }
EMULATED __m512i _mm512_add_epi32(__m512i a, __m512i b) { return a + b; }
EMULATED __m512 _mm512_abs_ps(__m512 a) { return __m512(__m512i(a) & 0x7fffffff); }
EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) { return a > b ? a : b; }
EMULATED __m512 _mm512_cvtepi32_ps(__m512i a) { return __builtin_convertvector(a, __m512); }
EMULATED __m512i _mm512_cvtepi8_epi32(__m128i a) { return __builtin_convertvector(a, __m512i); }

EMULATED __m512i _mm512_cvtps_epi32(__m512 a) {
  EACH_LANE a[lane] = __builtin_rintf(a[lane]);
  return __builtin_convertvector(a, __m512i);
}

EMULATED __m128i _mm512_cvtsepi32_epi8(__m512i a) {
  return __builtin_convertvector(a > 127 ? 127 : a < -128 ? -128 : a, __m128i);
}

EMULATED __m256bh _mm512_cvtneps_pbh(__m512 a) {
  const __m512i bits = __m512i(a);
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, __m256bh);
}

EMULATED unsigned _mm512_movepi32_mask(__m512i a) {
  unsigned mask = 0;
  EACH_LANE mask |= unsigned(a[lane] < 0) << lane;
  return mask;
}

EMULATED int _mm512_reduce_add_epi32(__m512i a) {
  int sum = 0;
  EACH_LANE sum += a[lane];
  return sum;
}

EMULATED float _mm512_reduce_max_ps(__m512 a) {
  float most = a[0];
  EACH_LANE most = a[lane] > most ? a[lane] : most;
  return most;
}

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  EACH_LANE c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

EMULATED __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) { return sums + _mm512_madd_epi16(a, b); }

// Each run of 16 bytes is a table of its own.
EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i indexes) {
  using Bytes = int8_t __attribute__((vector_size(64)));
  const Bytes from = Bytes(table);
  Bytes bytes = Bytes(indexes);
  for (int at = 0; at < 64; ++at) bytes[at] = bytes[at] < 0 ? 0 : from[at / 16 * 16 + bytes[at] % 16];
  return __m512i(bytes);
}

// The bytes of `a` are unsigned, and those of `b` signed.
EMULATED __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int shift = 0; shift < 32; shift += 8) sums += (a >> shift & 255) * (b << (24 - shift) >> 24);
  return sums;
}

// The hardware also flushes subnormal numbers to zero.
EMULATED __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  sums = _mm512_fmadd_ps(__m512(__m512i(a) >> 16 << 16), __m512(__m512i(b) >> 16 << 16), sums);
  return _mm512_fmadd_ps(__m512(__m512i(a) << 16), __m512(__m512i(b) << 16), sums);
}

EMULATED __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  const __m256bh halves[] = {_mm512_cvtneps_pbh(low), _mm512_cvtneps_pbh(high)};
  return __builtin_bit_cast(__m512bh, halves);
}

enum { _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8 };

// Rounds down, whatever the mode.
EMULATED __m512 _mm512_reduce_ps(__m512 a, int) {
  EACH_LANE a[lane] = __builtin_isinf(a[lane]) ? 0 : a[lane] - __builtin_floorf(a[lane]);
  return a;
}

EMULATED __m512 _mm512_scalef_ps(__m512 a, __m512 powers) {
  EACH_LANE a[lane] *= __builtin_exp2f(__builtin_floorf(powers[lane]));
  return a;
}

#include "amx_registers.h"
