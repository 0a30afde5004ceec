// Paged attention. A score sums over dimensions, with tokens in the lanes. An output sums over
// tokens in logical order, with dimensions in the lanes. Neither depends on where a token is stored.
#pragma once

#include "kernels.h"
#include "pages.h"
#include "rowwise.h"
#include "simd.h"

namespace foredraft {
namespace {

constexpr int kTileQueries = kRegisters == 32 ? kMaxQueries : 4;

template <bool kInt8, int kCount>
void score_pages(const HeadCache& cache, const Query* queries, int first_page, int pages, float scale, float* scores,
                 int stride) {
  constexpr int kPairBytes = 2 * kPageTokens * kItemBytes<kInt8>;
#if defined(__AVX512BF16__)
  // Queries rounded to bfloat16 meet such keys two dimensions at a time.
  uint32_t pairs[kMaxHeadDim / 2][kCount];
  for (int pair = 0; !kInt8 && pair < cache.head_dim / 2; ++pair) {
    for (int q = 0; q < kCount; ++q) {
      pairs[pair][q] = to_pair(queries[q].vector[2 * pair], queries[q].vector[2 * pair + 1]);
    }
  }
#endif
  for (int page = first_page; page < pages; ++page) {
    const char* keys = keys_of(cache, page);
    // Pages lie apart, so the hardware cannot guess the next. Its values are wanted soon too.
    const int later = smaller(page + 2, pages - 1);
    const char* next_keys = keys_of(cache, later);
    const char* values = value_of<kInt8>(cache, page * kPageTokens);
    if constexpr (kInt8) {
      __builtin_prefetch(key_scale_of(cache, later * kPageTokens), 0, 2);
      __builtin_prefetch(key_scale_of(cache, page * kPageTokens) + kPageTokens, 0, 2);
    }
    for (int token = 0; token < kPageTokens; token += kLanes) {
      Floats even[kCount] = {}, odd[kCount] = {};
      for (int pair = 0; pair < cache.head_dim / 2; ++pair) {
        if (token == 0) {
          __builtin_prefetch(next_keys + pair * kPairBytes, 0, 2);
          __builtin_prefetch(values + pair * kPairBytes, 0, 2);
        }
#if defined(__AVX512BF16__)
        if constexpr (!kInt8) {
          const __m512bh key = __m512bh(load<Words>(keys + pair * kPairBytes));
          static_assert(kLanes == kPageTokens);
          UNROLL for (int q = 0; q < kCount; ++q) {
            even[q] = _mm512_dpbf16_ps(even[q], key, __m512bh(pairs[pair][q] + Words{}));
          }
          continue;
        }
#endif
        const Halves key = load_halves<kInt8>(keys + pair * kPairBytes, token, kPageTokens);
        UNROLL for (int q = 0; q < kCount; ++q) {
          even[q] = multiply_add(key.low, splat(queries[q].vector[2 * pair]), even[q]);
          odd[q] = multiply_add(key.high, splat(queries[q].vector[2 * pair + 1]), odd[q]);
        }
      }
      Floats scales = splat(scale);
      if constexpr (kInt8) scales *= load(key_scale_of(cache, page * kPageTokens + token));
      UNROLL for (int q = 0; q < kCount; ++q) {
        store(scores + q * stride + page * kPageTokens + token, (even[q] + odd[q]) * scales);
      }
    }
  }
}

// Turns one query's scores, by slot, into unnormalised weights by logical position. Returns their sum.
float to_weights(const Query& query, float* scores) {
  for (int at = 0; at < query.scattered_count; ++at) scores[query.leading + at] = scores[query.scattered[at]];
  const int length = query.leading + query.scattered_count;
  const int padded = round_up(length, kLanes);
  for (int at = length; at < padded; ++at) scores[at] = -kInfinity;
  const int first = query.hidden / kLanes * kLanes;
  for (int at = first; at < query.hidden; ++at) scores[at] = -kInfinity;
  const float peak = maximum(scores + first, padded - first);
  Floats sum{};
  for (int at = first; at < padded; at += kLanes) {
    const Floats weights = exponential(load(scores + at) - peak);
    store(scores + at, weights);
    sum += weights;
  }
  return sum_lanes(sum);
}

// Continues the outputs over `tokens` values of one page, from `slot` on.
template <bool kInt8, int kCount>
INLINE void add_values(const HeadCache& cache, int slot, int tokens, const float* weights, int stride,
                       float (*sums)[kMaxHeadDim]) {
  const char* values = value_of<kInt8>(cache, slot);
  const int words = cache.value_width / 2;
  float scaled[kCount * kPageTokens];
  if constexpr (kInt8) {
    const float* scales = key_scale_of(cache, slot) + kPageTokens;
    UNROLL for (int q = 0; q < kCount; ++q) {
      for (int at = 0; at < tokens; ++at) scaled[q * kPageTokens + at] = weights[q * stride + at] * scales[at];
    }
    weights = scaled, stride = kPageTokens;
  }
  for (int word = 0; word < words; word += kLanes) {
    Floats low[kCount], high[kCount];
    UNROLL for (int q = 0; q < kCount; ++q) low[q] = load(sums[q] + word), high[q] = load(sums[q] + words + word);
    for (int token = 0; token < tokens; ++token) {
      const Halves value = load_halves<kInt8>(values + token * 2 * words * kItemBytes<kInt8>, word, words);
      UNROLL for (int q = 0; q < kCount; ++q) {
        const Floats weight = splat(weights[q * stride + token]);
        low[q] = multiply_add(value.low, weight, low[q]);
        high[q] = multiply_add(value.high, weight, high[q]);
      }
    }
    UNROLL for (int q = 0; q < kCount; ++q) store(sums[q] + word, low[q]), store(sums[q] + words + word, high[q]);
  }
}

template <bool kInt8, int kCount = kTileQueries>
void attend_tile(const HeadCache& cache, const Query* queries, int count, float scale, float* scores, int stride) {
  if constexpr (kCount > 1) {
    if (count < kCount) return attend_tile<kInt8, kCount - 1>(cache, queries, count, scale, scores, stride);
  }
  // Every query reads the slots from `shared_start` to `shared_end`.
  int shared_start = 0, shared_end = queries[0].leading, first_slot = queries[0].hidden, slots = 0;
  for (int q = 0; q < kCount; ++q) {
    const Query& query = queries[q];
    shared_start = larger(shared_start, query.hidden);
    shared_end = smaller(shared_end, query.leading);
    first_slot = smaller(first_slot, query.hidden);
    slots = larger(slots, query.scattered_count ? query.scattered[query.scattered_count - 1] + 1 : query.leading);
  }
  shared_end = larger(shared_start, shared_end);
  score_pages<kInt8, kCount>(cache, queries, first_slot / kPageTokens, count_tiles(slots, kPageTokens), scale, scores,
                             stride);

  float totals[kCount];
  alignas(64) float sums[kCount][kMaxHeadDim];
  const auto add_alone = [&](int q, int first, int end) {
    const Query& query = queries[q];
    for (int at = first; at < smaller(end, query.leading + query.scattered_count); ++at) {
      const int slot = at < query.leading ? at : query.scattered[at - query.leading];
      add_values<kInt8, 1>(cache, slot, 1, scores + q * stride + at, 0, sums + q);
    }
  };
  for (int q = 0; q < kCount; ++q) {
    totals[q] = to_weights(queries[q], scores + q * stride);
    for (int at = 0; at < cache.value_width; at += kLanes) store(sums[q] + at, Floats{});
    add_alone(q, queries[q].hidden, shared_start);
  }
  for (int slot = shared_start, end; slot < shared_end; slot = end) {
    end = smaller(round_up(slot + 1, kPageTokens), shared_end);
    add_values<kInt8, kCount>(cache, slot, end - slot, scores + slot, stride, sums);
  }
  for (int q = 0; q < kCount; ++q) {
    add_alone(q, shared_end, slots);
    for (int at = 0; at < cache.head_dim; ++at) queries[q].out[at] = sums[q][at] / totals[q];
  }
}

void attend(const HeadCache& cache, const Query* queries, int count, float scale, float* scores, int stride) {
  (cache.int8 ? attend_tile<true> : attend_tile<false>)(cache, queries, count, scale, scores, stride);
}

}  // namespace
}  // namespace foredraft
