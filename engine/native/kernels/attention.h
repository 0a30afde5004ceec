// Paged attention. A score sums over dimensions, with tokens in the lanes. An output sums over
// tokens in logical order, with dimensions in the lanes. Neither depends on where a token is stored.
#pragma once

#include "kernels.h"
#include "rowwise.h"
#include "simd.h"

namespace foredraft {
namespace {

constexpr int kTileQueries = kRegisters == 32 ? kMaxQueries : 4;
constexpr int kLineWords = 16;

INLINE uint32_t* keys_of(const HeadCache& cache, int page) { return cache.base + cache.pages[page] * cache.page_words; }

INLINE uint32_t* value_of(const HeadCache& cache, int slot) {
  return keys_of(cache, slot / kPageTokens) + cache.head_dim / 2 * kPageTokens +
         slot % kPageTokens * cache.value_words;
}

void store_kv(const HeadCache& cache, int slot, const float* key, const float* value) {
  uint32_t* keys = keys_of(cache, slot / kPageTokens) + slot % kPageTokens;
  for (int pair = 0; pair < cache.head_dim / 2; ++pair) {
    keys[pair * kPageTokens] = to_pair(key[2 * pair], key[2 * pair + 1]);
  }
  float padded[kMaxHeadDim];
  const int words = cache.value_words;
  for (int at = 0; at < 2 * words; ++at) padded[at] = at < cache.head_dim ? value[at] : 0.f;
  uint32_t* values = value_of(cache, slot);
  for (int word = 0; word < words; ++word) values[word] = to_pair(padded[word], padded[word + words]);
}

template <int kCount>
void score_pages(const HeadCache& cache, const Query* queries, int first_page, int pages, float scale, float* scores,
                 int stride) {
  for (int page = first_page; page < pages; ++page) {
    const uint32_t* keys = keys_of(cache, page);
    // Pages lie apart, so the hardware cannot guess the next. Its values are wanted soon too.
    const uint32_t* next_keys = keys_of(cache, smaller(page + 2, pages - 1));
    const uint32_t* values = value_of(cache, page * kPageTokens);
    for (int token = 0; token < kPageTokens; token += kLanes) {
      Floats even[kCount] = {}, odd[kCount] = {};
      for (int pair = 0; pair < cache.head_dim / 2; ++pair) {
        if (token == 0) {
          __builtin_prefetch(next_keys + pair * kLineWords, 0, 2);
          __builtin_prefetch(values + pair * kLineWords, 0, 2);
        }
        const Words words = load<Words>(keys + pair * kPageTokens + token);
        UNROLL for (int q = 0; q < kCount; ++q) {
          even[q] = multiply_add(low_half(words), splat(queries[q].vector[2 * pair]), even[q]);
          odd[q] = multiply_add(high_half(words), splat(queries[q].vector[2 * pair + 1]), odd[q]);
        }
      }
      UNROLL for (int q = 0; q < kCount; ++q) {
        store(scores + q * stride + page * kPageTokens + token, (even[q] + odd[q]) * scale);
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

// Continues the outputs over `tokens` values that lie together.
template <int kCount>
INLINE void add_values(const uint32_t* values, int words, int tokens, const float* weights, int stride,
                       float (*sums)[kMaxHeadDim]) {
  for (int word = 0; word < words; word += kLanes) {
    Floats low[kCount], high[kCount];
    UNROLL for (int q = 0; q < kCount; ++q) low[q] = load(sums[q] + word), high[q] = load(sums[q] + words + word);
    for (int token = 0; token < tokens; ++token) {
      const Words pairs = load<Words>(values + token * words + word);
      UNROLL for (int q = 0; q < kCount; ++q) {
        const Floats weight = splat(weights[q * stride + token]);
        low[q] = multiply_add(low_half(pairs), weight, low[q]);
        high[q] = multiply_add(high_half(pairs), weight, high[q]);
      }
    }
    UNROLL for (int q = 0; q < kCount; ++q) store(sums[q] + word, low[q]), store(sums[q] + words + word, high[q]);
  }
}

template <int kCount = kTileQueries>
void attend(const HeadCache& cache, const Query* queries, int count, float scale, float* scores, int stride) {
  if constexpr (kCount > 1) {
    if (count < kCount) return attend<kCount - 1>(cache, queries, count, scale, scores, stride);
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
  score_pages<kCount>(cache, queries, first_slot / kPageTokens, count_tiles(slots, kPageTokens), scale, scores, stride);

  const int words = cache.value_words;
  float totals[kCount];
  alignas(64) float sums[kCount][kMaxHeadDim];
  const auto add_alone = [&](int q, int first, int end) {
    const Query& query = queries[q];
    for (int at = first; at < smaller(end, query.leading + query.scattered_count); ++at) {
      const int slot = at < query.leading ? at : query.scattered[at - query.leading];
      add_values<1>(value_of(cache, slot), words, 1, scores + q * stride + at, 0, sums + q);
    }
  };
  for (int q = 0; q < kCount; ++q) {
    totals[q] = to_weights(queries[q], scores + q * stride);
    for (int at = 0; at < 2 * words; at += kLanes) store(sums[q] + at, Floats{});
    add_alone(q, queries[q].hidden, shared_start);
  }
  for (int slot = shared_start, end; slot < shared_end; slot = end) {
    end = smaller(round_up(slot + 1, kPageTokens), shared_end);
    add_values<kCount>(value_of(cache, slot), words, end - slot, scores + slot, stride, sums);
  }
  for (int q = 0; q < kCount; ++q) {
    add_alone(q, shared_end, slots);
    for (int at = 0; at < cache.head_dim; ++at) queries[q].out[at] = sums[q][at] / totals[q];
  }
}

}  // namespace
}  // namespace foredraft
