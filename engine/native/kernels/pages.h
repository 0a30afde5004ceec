// Where a head's keys and values lie in its pages, and how they are stored and widened.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

template <bool kInt8>
constexpr int kItemBytes = kInt8 ? 1 : 2;

// One query's outputs. The extra line keeps a tile's queries from crowding a few sets of the CPU's caches.
using HeadSums = float[kMaxHeadDim + 16];

INLINE char* keys_of(const HeadCache& cache, int place) {
  return find_page(cache, cache.pages[(place - cache.first_place) * cache.parts]);
}

template <bool kInt8>
INLINE char* value_of(const HeadCache& cache, int slot) {
  const int items = cache.head_dim * kPageTokens + slot % kPageTokens * cache.value_width;
  return keys_of(cache, slot / kPageTokens) + items * kItemBytes<kInt8>;
}

// The value's scale lies kPageTokens after the key's.
INLINE float* key_scale_of(const HeadCache& cache, int slot) {
  char* scales = keys_of(cache, slot / kPageTokens) + (cache.head_dim + cache.value_width) * kPageTokens;
  return reinterpret_cast<float*>(scales) + slot % kPageTokens;
}

INLINE int length_of(const Query& query) { return query.leading + query.scattered_count; }
INLINE int slot_of(const Query& query, int at) { return at < query.leading ? at : query.scattered[at - query.leading]; }

struct Range {
  int first, end;
};

INLINE Range pages_read_by(const Query* queries, int count) {
  int first_slot = queries[0].hidden, last_slot = 0;
  for (int q = 0; q < count; ++q) {
    first_slot = smaller(first_slot, queries[q].hidden);
    last_slot = larger(last_slot, slot_of(queries[q], length_of(queries[q]) - 1));
  }
  return {first_slot / kPageTokens, last_slot / kPageTokens + 1};
}

// Moves one query's scores from slots to logical positions. Returns the whole vectors that hold them, in which
// the positions that it does not see score minus infinity.
INLINE Range order_scores(const Query& query, float* scores) {
  for (int at = 0; at < query.scattered_count; ++at) scores[query.leading + at] = scores[query.scattered[at]];
  const int first = query.hidden / kLanes * kLanes, end = round_up(length_of(query), kLanes);
  for (int at = first; at < query.hidden; ++at) scores[at] = -kInfinity;
  for (int at = length_of(query); at < end; ++at) scores[at] = -kInfinity;
  return {first, end};
}

INLINE float greater(float peak, float sink) { return sink > peak ? sink : peak; }
// Exactly zero without a sink.
INLINE float sink_weight(float below_peak) { return below_peak == -kInfinity ? 0 : exponential(splat(below_peak))[0]; }

struct Halves {
  Floats low, high;
};

// Reads lanes from `at` of a row of `count` words, or of two rows of `count` bytes.
template <bool kInt8>
INLINE Halves load_halves(const char* row, int at, int count) {
  if constexpr (kInt8) return {widen_bytes(row + at), widen_bytes(row + count + at)};
  const Words words = load<Words>(row + at * sizeof(uint32_t));
  return {low_half(words), high_half(words)};
}

// Returns the scale. `values` is zero from `count` to a whole number of lanes.
INLINE float round_to_bytes(const float* values, int count, char* out, int stride) {
  const float peak = peak_of(values, count), steps = peak > 0 ? 127 / peak : 0;
  for (int at = 0; at < count; ++at) out[at * stride] = char(__builtin_bit_cast(uint32_t, values[at] * steps + kRounder));
  return peak / 127;
}

void store_kv(const HeadCache& cache, int slot, const float* key, const float* value) {
  float padded[kMaxHeadDim];
  const auto pad = [&](const float* head) {
    for (int at = 0; at < cache.value_width; ++at) padded[at] = at < cache.head_dim ? head[at] : 0.f;
  };
  char* keys = keys_of(cache, slot / kPageTokens);
  const int token = slot % kPageTokens, words = cache.value_width / 2;
  if (cache.int8) {
    float* scale = key_scale_of(cache, slot);
    pad(key);
    scale[0] = round_to_bytes(padded, cache.head_dim, keys + token, kPageTokens);
    pad(value);
    scale[kPageTokens] = round_to_bytes(padded, cache.value_width, value_of<true>(cache, slot), 1);
    return;
  }
  for (int pair = 0; pair < cache.head_dim / 2; ++pair) {
    store(keys + (pair * kPageTokens + token) * sizeof(uint32_t), to_pair(key[2 * pair], key[2 * pair + 1]));
  }
  pad(value);
  char* values = value_of<false>(cache, slot);
  for (int word = 0; word < words; ++word) {
    store(values + word * sizeof(uint32_t), to_pair(padded[word], padded[word + words]));
  }
}

}  // namespace
}  // namespace foredraft
