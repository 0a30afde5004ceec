// The two products of attention, on CPUs that multiply bfloat16 in pairs. Queries and weights are rounded
// to it. Values pair up by logical position, 2i with 2i + 1, wherever they are stored.
#pragma once

#include "kernels.h"
#include "pages.h"
#include "simd.h"

namespace foredraft {
namespace {

#if !defined(__AVX512BF16__)
template <int kCount>
void score_page_pairs(const HeadCache&, const Query*, int, int, float, float*, int);
template <int kCount>
void sum_value_pairs(const HeadCache&, const Query*, int, int, const float*, int, HeadSums*);
INLINE void store_rounded(float*, int, Floats) {}
#else
static_assert(kLanes == kPageTokens);

INLINE Floats add_pairs(Floats sum, Words pairs, uint32_t pair) {
  return _mm512_dpbf16_ps(sum, __m512bh(pairs), __m512bh(pair + Words{}));
}

// Writes the items from `at` of a row of bfloat16.
INLINE void store_rounded(float* row, int at, Floats values) { store(row + at / 2, _mm512_cvtneps_pbh(values)); }

// Two pages at a time, since one has too few sums to hide the instruction's latency.
template <int kCount>
void score_page_pairs(const HeadCache& cache, const Query* queries, int first_page, int pages, float scale,
                      float* scores, int stride) {
  constexpr int kPairBytes = sizeof(Words);
  const int dimension_pairs = cache.head_dim / 2;
  uint32_t pairs[kCount][kMaxHeadDim / 2 + kLanes];
  for (int q = 0; q < kCount; ++q) {
    const float* vector = queries[q].vector;
    for (int pair = 0; pair < dimension_pairs; ++pair) pairs[q][pair] = to_pair(vector[2 * pair], vector[2 * pair + 1]);
  }
  for (int first = first_page; first < pages; first += 2) {
    const char *keys[2], *next_keys[2], *values[2];
    int page[2];
    UNROLL for (int side = 0; side < 2; ++side) {
      page[side] = smaller(first + side, pages - 1);
      keys[side] = keys_of(cache, page[side]);
      next_keys[side] = keys_of(cache, smaller(page[side] + 2, pages - 1));
      values[side] = value_of<false>(cache, page[side] * kPageTokens);
    }
    Floats sums[kCount][2] = {};
    for (int pair = 0; pair < dimension_pairs; ++pair) {
      Words key[2];
      UNROLL for (int side = 0; side < 2; ++side) {
        __builtin_prefetch(next_keys[side] + pair * kPairBytes, 0, 2);
        __builtin_prefetch(values[side] + pair * kPairBytes, 0, 2);
        key[side] = load<Words>(keys[side] + pair * kPairBytes);
      }
      UNROLL for (int q = 0; q < kCount; ++q) {
        UNROLL for (int side = 0; side < 2; ++side) sums[q][side] = add_pairs(sums[q][side], key[side], pairs[q][pair]);
      }
    }
    UNROLL for (int q = 0; q < kCount; ++q) {
      UNROLL for (int side = 0; side < 2; ++side) {
        store(scores + q * stride + page[side] * kPageTokens, sums[q][side] * scale);
      }
    }
  }
}

// The sums of kCount queries for the two dimensions in each of kLanes words.
template <int kCount>
struct ValueSums {
  Floats low[kCount], high[kCount];

  // `weights` holds each query's pair, `stride` apart.
  INLINE void add(const char* first, const char* second, const float* weights, int stride) {
    const Words a = load<Words>(first), b = load<Words>(second);
    const Words lows = (a & 0xffffu) | b << 16, highs = a >> 16 | (b & 0xffff0000u);
    UNROLL for (int q = 0; q < kCount; ++q) {
      const uint32_t pair = load<uint32_t>(weights + q * stride);
      low[q] = add_pairs(low[q], lows, pair), high[q] = add_pairs(high[q], highs, pair);
    }
  }
};

template <int kCount, typename Work>
INLINE void continue_sums(const HeadCache& cache, HeadSums* sums, const Work& work) {
  const int words = cache.value_width / 2;
  for (int word = 0; word < words; word += kLanes) {
    ValueSums<kCount> held;
    UNROLL for (int q = 0; q < kCount; ++q) {
      held.low[q] = load(sums[q] + word), held.high[q] = load(sums[q] + words + word);
    }
    work(held, word * sizeof(uint32_t));
    UNROLL for (int q = 0; q < kCount; ++q) {
      store(sums[q] + word, held.low[q]), store(sums[q] + words + word, held.high[q]);
    }
  }
}

// Adds one query's pairs from the even position `first` until `end`.
void add_pairs_alone(const HeadCache& cache, const Query& query, int first, int end, const float* weights,
                     HeadSums* sums) {
  const int length = length_of(query);
  // A position that the query does not see has no weight, but its slot may hold anything.
  const auto value = [&](int at) {
    return value_of<false>(cache, slot_of(query, smaller(larger(at, query.hidden), length - 1)));
  };
  continue_sums<1>(cache, sums, [&](ValueSums<1>& held, int offset) {
    for (int at = first; at < smaller(end, length); at += 2) {
      held.add(value(at) + offset, value(at + 1) + offset, weights + at / 2, 0);
    }
  });
}

// Every query reads the slots from `shared_start` to `shared_end`.
template <int kCount>
void sum_value_pairs(const HeadCache& cache, const Query* queries, int shared_start, int shared_end,
                     const float* weights, int stride, HeadSums* sums) {
  const int start = round_up(shared_start, 2), end = larger(start, shared_end / 2 * 2);
  const int value_bytes = cache.value_width * 2;
  for (int q = 0; q < kCount; ++q) {
    add_pairs_alone(cache, queries[q], queries[q].hidden / 2 * 2, start, weights + q * stride, sums + q);
  }
  continue_sums<kCount>(cache, sums, [&](ValueSums<kCount>& held, int offset) {
    for (int slot = start; slot < end;) {
      const char* value = value_of<false>(cache, slot) + offset;
      const int page_end = smaller(round_up(slot + 1, kPageTokens), end);
      for (; slot < page_end; slot += 2, value += 2 * value_bytes) {
        held.add(value, value + value_bytes, weights + slot / 2, stride);
      }
    }
  });
  for (int q = 0; q < kCount; ++q) {
    add_pairs_alone(cache, queries[q], end, length_of(queries[q]), weights + q * stride, sums + q);
  }
}
#endif

}  // namespace
}  // namespace foredraft
