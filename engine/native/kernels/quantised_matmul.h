// The product with integer, fp8 or MXFP4 weights. Each span of inputs is summed alone, then scaled and
// added to the total. On x86, integer weights meet activations rounded to 16 bits with a scale for each
// span of each row: that is twice as fast as floats, and an outlier costs its neighbours little.
#pragma once

#include "blocks.h"
#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

#if defined(__x86_64__)
constexpr bool kShortProducts = true;
#else
constexpr bool kShortProducts = false;
#endif

template <Format kFormat>
constexpr bool kRoundsInputs = kShortProducts && kFormat != Format::fp8;

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using HalfShorts = uint16_t __attribute__((vector_size(kLanes * 2)));

constexpr float kShortSteps = 32767;
static_assert(kMaxSpan * 128 * kShortSteps < 0x1p31f);
// With 16-bit weights, a span's sum fits 32 bits if its inputs' magnitudes add up to this before rounding.
constexpr float kSpanSteps = 65536 - kMaxSpan;
// FP4's values are whole halves, and a byte shuffle leaves those in the high byte of a 16-bit integer.
constexpr int kFp4Unit = 2 * 256;
// So that a group's sum fits 32 bits, its inputs give up one bit.
constexpr float kFp4Headroom = 2;
static_assert(kMxGroup * 6 * kFp4Unit * (kShortSteps / kFp4Headroom + 1) < 0x1p31f);

// The magnitude that becomes kShortSteps.
INLINE float range_of(Format format, const float* values, int count) {
  const float peak = peak_of(values, count);
  if (format == Format::mxfp4) return peak * kFp4Headroom;
  if (format != Format::int16) return peak;
  Floats sizes{};
  for (int at = 0; at < count; at += kLanes) sizes += Floats(load<Words>(values + at) & 0x7fffffffu);
  const float crowded = sum_lanes(sizes) * (kShortSteps / kSpanSteps);
  return crowded > peak ? crowded : peak;
}

// A tile's rounded inputs lie as [chunk][row][kChunk]. Their scales follow, as [span][row].
void round_to_shorts(Format format, const float* in, int rows, int depth, int span, float* packed) {
  uint16_t* shorts = reinterpret_cast<uint16_t*>(packed);
  float* scale = packed + size_t(rows) * depth / 2;
  for (int first = 0; first < depth; first += span) {
    const int end = smaller(first + span, depth);
    for (int row = 0; row < rows; ++row) {
      const float* from = in + size_t(row) * depth;
      const float range = range_of(format, from + first, end - first);
      const float steps = range > 0 ? kShortSteps / range : 0;
      *scale++ = range / (format == Format::mxfp4 ? kShortSteps * kFp4Unit : kShortSteps);
      for (int at = first; at < end; at += kLanes) {
        store(shorts + (size_t(at / kChunk) * rows + row) * kChunk + at % kChunk,
              __builtin_convertvector(Words(load(from + at) * steps + kRounder), HalfShorts));
      }
    }
  }
}

// Each lane gains the products of two weights with two inputs.
INLINE Ints add_short_products(Ints sums, [[maybe_unused]] Shorts weights, [[maybe_unused]] Words inputs) {
#if defined(__AVX512VNNI__)
  sums = Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
#elif defined(__AVX512F__)
  sums += Ints(_mm512_madd_epi16(__m512i(weights), __m512i(inputs)));
#elif defined(__AVX2__)
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+x"(sums), "=&x"(products)
               : "x"(weights), "x"(inputs)
               : "memory");
#elif defined(__x86_64__)
  sums += Ints(_mm_madd_epi16(__m128i(weights), __m128i(inputs)));
#endif
#if defined(__x86_64__)
  // Stops the compiler from regrouping the additions, which would spill the sums.
  asm("" : "+v"(sums));
#endif
  return sums;
}

// FP4 codes as whole halves: 0, 1, 2, 3, 4, 6, 8, 12, and then their negatives.
template <typename Vector>
INLINE Vector fp4_halves(Vector codes) {
  const auto most = [](Vector a, Vector b) { return a > b ? a : b; };
  const Vector index = codes & 7, size = most(index, most(2 * index - 4, 4 * index - 16)), negative = codes > 7;
  return (size ^ negative) - negative;
}

// Takes a code in bits 8 to 11 of each 16, and gives its value times kFp4Unit.
INLINE Shorts widen_fp4(Words codes) {
#if defined(__AVX2__)
#define HALVES 0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc
#if defined(__AVX512F__)
  return Shorts(_mm512_shuffle_epi8(__m512i(Words{HALVES, HALVES, HALVES, HALVES}), __m512i(codes)));
#else
  return Shorts(_mm256_shuffle_epi8(__m256i(Words{HALVES, HALVES}), __m256i(codes)));
#endif
#undef HALVES
#else
  return fp4_halves(Shorts(codes) >> 8) * 256;
#endif
}

// Two neighbouring inputs' weights, one from each half of the word.
template <Format kFormat>
INLINE Shorts unpack_pair(Words words, int pair, Words zeros) {
  if constexpr (kFormat == Format::int16) return Shorts(words);
  if constexpr (kFormat == Format::int8) return (pair ? Shorts(words) : Shorts(words) << 8) >> 8;
  if constexpr (kFormat == Format::mxfp4) return widen_fp4((pair < 3 ? words << (8 - 4 * pair) : words >> 4) & 0x0f000f00u);
  return Shorts(words >> 4 * pair & 0x000f000fu) - Shorts(zeros);
}

template <Format kFormat>
INLINE Floats unpack_one(Words words, int input, Words zeros) {
  const int shift = paired_shift(kFormat, input);
  if constexpr (kFormat == Format::int4) {
    return __builtin_convertvector(Ints((words >> shift & 15) - (zeros & 15)), Floats);
  }
  if constexpr (kFormat == Format::mxfp4) {
    return __builtin_convertvector(fp4_halves(Ints(words >> shift & 15)), Floats) * 0.5f;
  }
  const Words top = words << (24 - shift);
  if constexpr (kFormat == Format::int8) return __builtin_convertvector(Ints(top) >> 24, Floats);
  // Read as a normal number, a subnormal x gives x / 2 + 2^-7. Undoing that can only raise a normal one.
  const Floats normal = Floats((top >> 4 & 0x07f00000u) + (120u << 23));
  const Floats subnormal = multiply_add(normal, splat(2.f), splat(-0x1p-6f));
  return Floats(Words(subnormal < normal ? subnormal : normal) | (top & 0x80000000u));
}

template <Format kFormat, int kRows, int kVectors>
INLINE void add_word(const uint32_t* weights, const float* packed, int word, const Words* zeros,
                     Ints (&sums)[kRows][kVectors]) {
  constexpr int kPairs = inputs_per_word(kFormat) / 2;
  UNROLL for (int pair = 0; pair < kPairs; ++pair) {
    Shorts columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = unpack_pair<kFormat>(load<Words>(weights + v * kLanes), pair, zeros[v]);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Words inputs = load<uint32_t>(packed + row * kChunk / 2 + word * kPairs + pair) + Words{};
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = add_short_products(sums[row][v], columns[v], inputs);
    }
    keep_order();
  }
}

template <Format kFormat, int kRows, int kVectors>
INLINE void add_word(const uint32_t* weights, const float* packed, int word, const Words* zeros,
                     Floats (&sums)[kRows][kVectors]) {
  constexpr int kInputs = inputs_per_word(kFormat);
  UNROLL for (int input = 0; input < kInputs; ++input) {
    Floats columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = unpack_one<kFormat>(load<Words>(weights + v * kLanes), input, zeros[v]);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats activation = splat(packed[row * kChunk + word * kInputs + input]);
      UNROLL for (int v = 0; v < kVectors; ++v) add_product(sums[row][v], columns[v], activation);
    }
    keep_order();
  }
}

template <Format kFormat>
INLINE Floats scales_of(const MatmulTask& task, int panel, int group, int column) {
  if constexpr (kFormat != Format::mxfp4) return load(task.scales + (panel * task.groups + group) * kPanel + column);
  const uint32_t* words = task.exponents + (panel * exponent_words(task.groups) + group / 4) * kPanel + column;
  return Floats((load<Words>(words) >> group % 4 * 8 & 255) << 23);
}

template <bool kRounded>
struct SpanSum {
  using Vector = Floats;
};
template <>
struct SpanSum<true> {
  using Vector = Ints;
};

// On AVX2, this few rows fit a tile as wide as a panel, which reads the weights once and in order.
template <Format kFormat>
constexpr int kWideRows = kLanes != 8 ? 0 : kFormat == Format::int16 ? 3 : kFormat == Format::int8 ? 2 : 0;
constexpr int kWordsAhead = 10;

// Continues the totals of one tile, from `column` of its panel, over one block.
template <Format kFormat, int kRows = kTileRows, int kVectors = kTileVectors>
void multiply_spans(const MatmulTask& task, const Visit& at, int column, Prefetcher ahead) {
  if constexpr (kRows > 1) {
    if (at.rows < kRows) return multiply_spans<kFormat, kRows - 1, kVectors>(task, at, column, ahead);
  }
  constexpr bool kRounded = kRoundsInputs<kFormat>;
  constexpr int kWords = kChunk / inputs_per_word(kFormat), kChunkFloats = kRounded ? kChunk / 2 : kChunk;
  const float* tile = task.packed + size_t(at.row) * task.depth;
  const float* packed = tile + size_t(at.first_input / kChunk) * kRows * kChunkFloats;
  const float* row_scales = tile + size_t(kRows) * task.depth / 2 + at.first_input / task.span * kRows;
  const uint32_t* weights = at.weights + column;
  float* const totals = at.sums + column;
  for (int first = at.first_input, end = first + at.inputs; first < end; first += task.span, row_scales += kRows) {
    constexpr bool kOneGroup = kFormat == Format::int8 || kFormat == Format::int16;
    const int group = kOneGroup ? 0 : first / (kFormat == Format::mxfp4 ? kMxGroup : task.group);
    Words zeros[kVectors] = {};
    if constexpr (kFormat == Format::int4) {
      const uint32_t* words = task.zeros + (at.panel * zero_words(task.groups) + group / 8) * kPanel + column;
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Words zero = load<Words>(words + v * kLanes) >> group % 8 * 4 & 15;
        zeros[v] = zero | zero << 16;
      }
    }
    typename SpanSum<kRounded>::Vector sums[kRows][kVectors] = {};
    for (int left = smaller(task.span, end - first); left > 0; left -= kChunk) {
      UNROLL for (int word = 0; word < kWords; ++word) {
        if constexpr (kVectors == kTileVectors) {
          ahead.issue_for<kWords>(word);
        } else if constexpr (kRows > 1 || kFormat != Format::int16) {
          // One row of 16-bit weights is fastest with the hardware's prefetching alone.
          const uint32_t* later = weights + (word + kWordsAhead) * kPanel;
          __builtin_prefetch(later), __builtin_prefetch(later + kPanel / 2);
        }
        add_word<kFormat>(weights + word * kPanel, packed, word, zeros, sums);
      }
      weights += kWords * kPanel;
      packed += kRows * kChunkFloats;
    }
    Floats scales[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = scales_of<kFormat>(task, at.panel, group, column + v * kLanes);
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* total = totals + row * kPanel + v * kLanes;
        Floats sum = __builtin_convertvector(sums[row][v], Floats);
        if constexpr (kFormat == Format::int16) {
          // The columns' scales come at the end, with the strays.
          store(total, multiply_add(sum, splat(row_scales[row]), load(total)));
        } else {
          if constexpr (kRounded) sum *= row_scales[row];
          store(total, multiply_add(sum, scales[v], load(total)));
        }
      }
    }
  }
}

template <Format kFormat>
INLINE void multiply_visit(const MatmulTask& task, const Blocks& blocks, const Visit& at) {
  if (at.first_input == 0) __builtin_memset(at.sums, 0, at.rows * kPanel * sizeof(float));
  if constexpr (kWideRows<kFormat> > 0) {
    if (task.rows <= kWideRows<kFormat> && !task.many_streams) {
      return multiply_spans<kFormat, kWideRows<kFormat>, kPanel / kLanes>(task, at, 0, {});
    }
  }
  for (int slice = 0; slice < kSlices; ++slice) {
    multiply_spans<kFormat>(task, at, slice * kTileColumns, blocks.prefetcher(at, slice));
  }
}

template <Format kFormat>
void multiply_quantised_panels(const MatmulTask& task) {
  const Blocks blocks(task, kSlices);
  blocks.for_each([&](const Visit& at) { multiply_visit<kFormat>(task, blocks, at); });
}

}  // namespace
}  // namespace foredraft
