// Paged attention. A score sums over dimensions, with tokens in the lanes. An output sums over
// tokens in logical order, with dimensions in the lanes. Neither depends on where a token is stored.
#pragma once

#include "amx_attention.h"
#include "kernels.h"
#include "pages.h"
#include "paired_attention.h"
#include "rowwise.h"
#include "simd.h"

namespace foredraft {
namespace {

template <bool kInt8>
constexpr int kTileQueries = kPairProducts && !kInt8 ? 12 : kRegisters == 32 ? 6 : 4;
static_assert(kTileQueries<false> <= kMaxQueries);

template <bool kInt8, int kCount>
void score_pages(const HeadCache& cache, const Query* queries, int first_page, int pages, float scale, float* scores,
                 int stride) {
  constexpr int kPairBytes = 2 * kPageTokens * kItemBytes<kInt8>;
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
// With `kPaired` the weights are bfloat16.
template <bool kPaired>
float to_weights(const Query& query, float* scores) {
  const auto [first, padded] = order_scores(query, scores);
  const float peak = greater(maximum(scores + first, padded - first), query.sink);
  Floats sum{};
  for (int at = first; at < padded; at += kLanes) {
    const Floats weights = exponential(load(scores + at) - peak);
    if constexpr (kPaired) {
      store_rounded(scores, at, weights);
    } else {
      store(scores + at, weights);
    }
    sum += weights;
  }
  return sum_lanes(sum) + sink_weight(query.sink - peak);
}

// Continues the outputs over `tokens` values of one page, from `slot` on.
template <bool kInt8, int kCount>
INLINE void add_values(const HeadCache& cache, int slot, int tokens, const float* weights, int stride,
                       HeadSums* sums) {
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

// Every query reads the slots from `shared_start` to `shared_end`.
template <bool kInt8, int kCount>
void sum_values(const HeadCache& cache, const Query* queries, int shared_start, int shared_end, const float* weights,
                int stride, HeadSums* sums) {
  const auto add_alone = [&](int q, int first, int end) {
    for (int at = first; at < smaller(end, length_of(queries[q])); ++at) {
      add_values<kInt8, 1>(cache, slot_of(queries[q], at), 1, weights + q * stride + at, 0, sums + q);
    }
  };
  for (int q = 0; q < kCount; ++q) add_alone(q, queries[q].hidden, shared_start);
  for (int slot = shared_start, end; slot < shared_end; slot = end) {
    end = smaller(round_up(slot + 1, kPageTokens), shared_end);
    add_values<kInt8, kCount>(cache, slot, end - slot, weights + slot, stride, sums);
  }
  for (int q = 0; q < kCount; ++q) add_alone(q, shared_end, length_of(queries[q]));
}

template <bool kInt8, int kCount = kTileQueries<kInt8>>
void attend_tile(const HeadCache& cache, const Query* queries, int count, float scale, float* scores, int stride) {
  if constexpr (kCount > 1) {
    if (count < kCount) return attend_tile<kInt8, kCount - 1>(cache, queries, count, scale, scores, stride);
  }
  int shared_start = 0, shared_end = queries[0].leading;
  for (int q = 0; q < kCount; ++q) {
    shared_start = larger(shared_start, queries[q].hidden);
    shared_end = smaller(shared_end, queries[q].leading);
  }
  shared_end = larger(shared_start, shared_end);
  const auto [first_page, pages] = pages_read_by(queries, kCount);
  constexpr bool kPaired = kPairProducts && !kInt8;
  if constexpr (kPaired) {
    score_page_pairs<kCount>(cache, queries, first_page, pages, scale, scores, stride);
  } else {
    score_pages<kInt8, kCount>(cache, queries, first_page, pages, scale, scores, stride);
  }

  float totals[kCount];
  alignas(64) HeadSums sums[kCount];
  for (int q = 0; q < kCount; ++q) {
    totals[q] = to_weights<kPaired>(queries[q], scores + q * stride);
    for (int at = 0; at < cache.value_width; at += kLanes) store(sums[q] + at, Floats{});
  }
  if constexpr (kPaired) {
    sum_value_pairs<kCount>(cache, queries, shared_start, shared_end, scores, stride, sums);
  } else {
    sum_values<kInt8, kCount>(cache, queries, shared_start, shared_end, scores, stride, sums);
  }
  for (int q = 0; q < kCount; ++q) {
    for (int at = 0; at < cache.head_dim; ++at) queries[q].out[at] = sums[q][at] / totals[q];
  }
}

int tile_queries(const HeadCache& cache) {
#if defined(__AMX_TILE__)
  if (attends_on_amx(cache)) return kAmxRows;
#endif
  return cache.int8 ? kTileQueries<true> : kTileQueries<false>;
}

void attend(const HeadCache& cache, const Query* queries, int count, float scale, float* scores, int stride) {
#if defined(__AMX_TILE__)
  if (attends_on_amx(cache)) return attend_on_amx(cache, queries, count, scale, scores, stride);
#endif
  (cache.int8 ? attend_tile<true> : attend_tile<false>)(cache, queries, count, scale, scores, stride);
}

}  // namespace
}  // namespace foredraft
