// The product with int8, int4 or fp8 weights. Each span of inputs is summed alone, then scaled and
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

// A tile's rounded inputs lie as [chunk][row][kChunk]. Their scales follow, as [span][row].
void round_to_shorts(const float* in, int rows, int depth, int span, float* packed) {
  uint16_t* shorts = reinterpret_cast<uint16_t*>(packed);
  float* scale = packed + size_t(rows) * depth / 2;
  for (int first = 0; first < depth; first += span) {
    const int end = smaller(first + span, depth);
    for (int row = 0; row < rows; ++row) {
      const float* from = in + size_t(row) * depth;
      const float peak = peak_of(from + first, end - first);
      const float steps = peak > 0 ? kShortSteps / peak : 0;
      *scale++ = peak / kShortSteps;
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
  sums += Ints(_mm256_madd_epi16(__m256i(weights), __m256i(inputs)));
#elif defined(__x86_64__)
  sums += Ints(_mm_madd_epi16(__m128i(weights), __m128i(inputs)));
#endif
#if defined(__x86_64__)
  // Stops the compiler from regrouping the additions, which would spill the sums.
  asm("" : "+v"(sums));
#endif
  return sums;
}

// Two neighbouring inputs' weights, one from each half of the word.
template <Format kFormat>
INLINE Shorts unpack_pair(Words words, int pair, Words zeros) {
  if constexpr (kFormat == Format::int8) return (pair ? Shorts(words) : Shorts(words) << 8) >> 8;
  return Shorts(words >> 4 * pair & 0x000f000fu) - Shorts(zeros);
}

template <Format kFormat>
INLINE Floats unpack_one(Words words, int input, Words zeros) {
  const int shift = paired_shift(kFormat, input);
  if constexpr (kFormat == Format::int4) {
    return __builtin_convertvector(Ints((words >> shift & 15) - (zeros & 15)), Floats);
  }
  const Words top = words << (24 - shift);
  if constexpr (kFormat == Format::int8) return __builtin_convertvector(Ints(top) >> 24, Floats);
  // Read as a normal number, a subnormal x gives x / 2 + 2^-7. Undoing that can only raise a normal one.
  const Floats normal = Floats((top >> 4 & 0x07f00000u) + (120u << 23));
  const Floats subnormal = multiply_add(normal, splat(2.f), splat(-0x1p-6f));
  return Floats(Words(subnormal < normal ? subnormal : normal) | (top & 0x80000000u));
}

template <Format kFormat, int kRows>
INLINE void add_word(const uint32_t* weights, const float* packed, int word, const Words* zeros,
                     Ints (&sums)[kRows][kTileVectors]) {
  constexpr int kPairs = inputs_per_word(kFormat) / 2;
  UNROLL for (int pair = 0; pair < kPairs; ++pair) {
    Shorts columns[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      columns[v] = unpack_pair<kFormat>(load<Words>(weights + v * kLanes), pair, zeros[v]);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Words inputs = load<uint32_t>(packed + row * kChunk / 2 + word * kPairs + pair) + Words{};
      UNROLL for (int v = 0; v < kTileVectors; ++v) sums[row][v] = add_short_products(sums[row][v], columns[v], inputs);
    }
    keep_order();
  }
}

template <Format kFormat, int kRows>
INLINE void add_word(const uint32_t* weights, const float* packed, int word, const Words* zeros,
                     Floats (&sums)[kRows][kTileVectors]) {
  constexpr int kInputs = inputs_per_word(kFormat);
  UNROLL for (int input = 0; input < kInputs; ++input) {
    Floats columns[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      columns[v] = unpack_one<kFormat>(load<Words>(weights + v * kLanes), input, zeros[v]);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats activation = splat(packed[row * kChunk + word * kInputs + input]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) add_product(sums[row][v], columns[v], activation);
    }
    keep_order();
  }
}

template <bool kRounded>
struct SpanSum {
  using Vector = Floats;
};
template <>
struct SpanSum<true> {
  using Vector = Ints;
};

// Continues the totals of one tile, from `column` of its panel, over one block.
template <Format kFormat, int kRows = kTileRows>
void multiply_spans(const MatmulTask& task, const Visit& at, int column, Prefetcher ahead) {
  if constexpr (kRows > 1) {
    if (at.rows < kRows) return multiply_spans<kFormat, kRows - 1>(task, at, column, ahead);
  }
  constexpr bool kRounded = kRoundsInputs<kFormat>;
  constexpr int kWords = kChunk / inputs_per_word(kFormat), kChunkFloats = kRounded ? kChunk / 2 : kChunk;
  const float* tile = task.packed + size_t(at.row) * task.depth;
  const float* packed = tile + size_t(at.first_input / kChunk) * kRows * kChunkFloats;
  const float* row_scales = tile + size_t(kRows) * task.depth / 2 + at.first_input / task.span * kRows;
  const uint32_t* weights = at.weights + column;
  float* const totals = at.sums + column;
  for (int first = at.first_input, end = first + at.inputs; first < end; first += task.span, row_scales += kRows) {
    const int group = kFormat == Format::int8 ? 0 : first / task.group;
    Words zeros[kTileVectors] = {};
    if constexpr (kFormat == Format::int4) {
      const uint32_t* words = task.zeros + (at.panel * zero_words(task.groups) + group / 8) * kPanel + column;
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Words zero = load<Words>(words + v * kLanes) >> group % 8 * 4 & 15;
        zeros[v] = zero | zero << 16;
      }
    }
    typename SpanSum<kRounded>::Vector sums[kRows][kTileVectors] = {};
    for (int left = smaller(task.span, end - first); left > 0; left -= kChunk) {
      UNROLL for (int word = 0; word < kWords; ++word) {
        ahead.issue_for<kWords>(word);
        add_word<kFormat, kRows>(weights + word * kPanel, packed, word, zeros, sums);
      }
      weights += kWords * kPanel;
      packed += kRows * kChunkFloats;
    }
    const float* scales = task.scales + (at.panel * task.groups + group) * kPanel + column;
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        float* total = totals + row * kPanel + v * kLanes;
        Floats sum = __builtin_convertvector(sums[row][v], Floats);
        if constexpr (kRounded) sum *= row_scales[row];
        store(total, multiply_add(sum, load(scales + v * kLanes), load(total)));
      }
    }
  }
}

template <Format kFormat>
void multiply_quantised_panels(const MatmulTask& task) {
  const Blocks blocks(task, kSlices);
  blocks.for_each([&](const Visit& at) {
    if (at.first_input == 0) __builtin_memset(at.sums, 0, at.rows * kPanel * sizeof(float));
    for (int slice = 0; slice < kSlices; ++slice) {
      multiply_spans<kFormat>(task, at, slice * kTileColumns, blocks.prefetcher(at, slice));
    }
  });
}

}  // namespace
}  // namespace foredraft
