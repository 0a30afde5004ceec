// Attention on AMX, for up to 16 queries. Queries and weights are rounded to bfloat16.
//
// A product rounds a page's worth of values at once. So pages here are logical: 16 positions of a query's own
// sequence, wherever they are stored. The positions outside its whole pages are added one by one.
#pragma once

#include "amx.h"
#include "kernels.h"
#include "pages.h"
#include "simd.h"

namespace foredraft {
namespace {

#if defined(__AMX_TILE__)
static_assert(kAmxRows == kPageTokens && kAmxRows == kMaxQueries);

// The dimensions that a square sums values for.
constexpr int kSquareDimensions = 4 * kLanes;
constexpr float kLog2E = 1.44269504f;

INLINE bool attends_on_amx(const HeadCache& cache) { return !cache.int8 && cache.head_dim % kSquareDimensions == 0; }

void score_on_amx(const HeadCache& cache, const Query* queries, int count, int first_page, int pages, float scale,
                  float* scores, int stride) {
  constexpr int kRegisterBytes = kAmxRows * kAmxRowBytes, kStep = 2 * kLanes;
  const int steps = cache.head_dim / kStep;
  alignas(64) char rounded[kMaxHeadDim / kStep][kAmxRows][kAmxRowBytes];
  for (int q = 0; q < count; ++q) {
    for (int step = 0; step < steps; ++step) {
      const float* from = queries[q].vector + step * kStep;
      store(rounded[step][q], _mm512_cvtne2ps_pbh(load(from + kLanes) * scale, load(from) * scale));
    }
  }
  publish(rounded);
  for (int page = first_page; page < pages; page += 2) {
    const int second = smaller(page + 1, pages - 1);
    const char *keys = keys_of(cache, page), *second_keys = keys_of(cache, second);
    // Pages lie apart, so the hardware cannot guess the next. Their values are wanted soon too.
    UNROLL for (int side = 0; side < 2; ++side) {
      const char* later_keys = keys_of(cache, smaller(page + side + 2, pages - 1));
      const char* values = (side ? second_keys : keys) + steps * kRegisterBytes;
      for (int at = 0; at < steps * kRegisterBytes; at += kAmxRowBytes) prefetch(later_keys + at), prefetch(values + at);
    }
    _tile_zero(0);
    _tile_zero(1);
    for (int step = 0; step < steps; step += 2) {
      if (steps > 2 || page == first_page) {
        _tile_loadd(4, rounded[step], kAmxRowBytes);
        _tile_loadd(5, rounded[step + 1], kAmxRowBytes);
      }
      _tile_loadd(6, keys + step * kRegisterBytes, kAmxRowBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, second_keys + step * kRegisterBytes, kAmxRowBytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(6, keys + (step + 1) * kRegisterBytes, kAmxRowBytes);
      _tile_dpbf16ps(0, 5, 6);
      _tile_loadd(7, second_keys + (step + 1) * kRegisterBytes, kAmxRowBytes);
      _tile_dpbf16ps(1, 5, 7);
    }
    _tile_stored(0, scores + page * kPageTokens, stride * sizeof(float));
    _tile_stored(1, scores + second * kPageTokens, stride * sizeof(float));
  }
  publish(scores);
}

// Turns one query's scores, in powers of two, into unnormalised weights by logical position. Returns their sum.
float to_rounded_weights(const Query& query, float* scores) {
  const auto [first, end] = order_scores(query, scores);
  Floats even = load(scores + end - kLanes), odd = even;
  for (int at = first; at + 2 * kLanes <= end; at += 2 * kLanes) {
    even = _mm512_max_ps(even, load(scores + at)), odd = _mm512_max_ps(odd, load(scores + at + kLanes));
  }
  const float sink = query.sink * kLog2E, peak = greater(_mm512_reduce_max_ps(_mm512_max_ps(even, odd)), sink);
  Floats sum{};
  for (int at = first; at < end; at += kLanes) {
    const Floats power = load(scores + at) - peak;
    const Floats fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    // Two to that fraction, within 1e-4: far finer than bfloat16.
    constexpr float kTerms[] = {0.227644f, 0.695117f, 1.f};
    Floats series = splat(0.077068f);
    UNROLL for (int term = 0; term < 3; ++term) series = multiply_add(series, fraction, splat(kTerms[term]));
    const Floats weights = high_half(Words(_mm512_scalef_ps(series, power)) + 0x8000);
    store(scores + at, weights);
    sum += weights;
  }
  return sum_lanes(sum) + sink_weight((sink - peak) / kLog2E);
}

// Adds the pages from `first` to `end` to the sums of the queries in `takers`, a set of bits.
//
// A word of values holds two dimensions. A weight is a float whose low half is zero, so as a pair it takes
// the high dimension, and read two bytes later the low one.
template <typename ValuesOf>
INLINE void add_pages_on_amx(const HeadCache& cache, unsigned takers, int first, int end, const ValuesOf& values_of,
                             const float* weights, int stride, HeadSums* sums) {
  const int words = cache.value_width / 2, value_bytes = words * sizeof(uint32_t);
  alignas(64) float square[kAmxRows][kSquareDimensions];
  for (int word = 0; word < words; word += 2 * kLanes) {
    publish(weights), publish(sums);
    _tile_loadd(0, sums[0] + word, sizeof *sums);
    _tile_loadd(1, sums[0] + word + kLanes, sizeof *sums);
    _tile_loadd(2, sums[0] + words + word, sizeof *sums);
    _tile_loadd(3, sums[0] + words + word + kLanes, sizeof *sums);
    for (int page = first; page < end; ++page) {
      const char* values = values_of(page) + word * sizeof(uint32_t);
      const char* pairs = reinterpret_cast<const char*>(weights + page * kPageTokens);
      _tile_loadd(5, pairs, stride * sizeof(float));
      _tile_loadd(6, values, value_bytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_loadd(7, values + kAmxRowBytes, value_bytes);
      _tile_dpbf16ps(3, 5, 7);
      _tile_loadd(4, pairs + 2, stride * sizeof(float));
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
    }
    _tile_stored(0, square[0], sizeof *square);
    _tile_stored(1, square[0] + kLanes, sizeof *square);
    _tile_stored(2, square[0] + 2 * kLanes, sizeof *square);
    _tile_stored(3, square[0] + 3 * kLanes, sizeof *square);
    publish(square);
    for (unsigned left = takers; left; left &= left - 1) {
      const int q = __builtin_ctz(left);
      __builtin_memcpy(sums[q] + word, square[q], sizeof *square / 2);
      __builtin_memcpy(sums[q] + words + word, square[q] + 2 * kLanes, sizeof *square / 2);
    }
  }
}

// A query's whole pages. They leave out its last position, which the weights read two bytes later reach into.
struct WholePages {
  int first, end;
  int stored_end;  // Until here they are pages of the cache too.
};

INLINE WholePages whole_pages_of(const Query& query) {
  const int first = count_tiles(query.hidden, kPageTokens), end = larger(first, (length_of(query) - 1) / kPageTokens);
  return {first, end, larger(first, smaller(end, query.leading / kPageTokens))};
}

void sum_outside_whole_pages(const HeadCache& cache, const Query& query, const float* weights, float* sums) {
  const WholePages whole = whole_pages_of(query);
  const int length = length_of(query), words = cache.value_width / 2;
  for (int word = 0; word < words; word += 2 * kLanes) {
    Floats low[2] = {}, high[2] = {};
    const auto add_within_page = [&](int first, int end) {
      const char* value = nullptr;
      for (int at = first; at < end; ++at) {
        const bool follows = first < at && at < query.leading;
        value = follows ? value + words * sizeof(uint32_t) : value_of<false>(cache, slot_of(query, at));
        UNROLL for (int side = 0; side < 2; ++side) {
          const Halves halves = load_halves<false>(value, word + side * kLanes, words);
          low[side] = multiply_add(halves.low, splat(weights[at]), low[side]);
          high[side] = multiply_add(halves.high, splat(weights[at]), high[side]);
        }
      }
    };
    add_within_page(query.hidden, smaller(whole.first * kPageTokens, length));
    add_within_page(whole.end * kPageTokens, length);
    UNROLL for (int side = 0; side < 2; ++side) {
      store(sums + word + side * kLanes, low[side]), store(sums + words + word + side * kLanes, high[side]);
    }
  }
}

// Stored pages come first, in runs that the same queries take. A branch of a tree then gathers the rest.
void add_whole_pages(const HeadCache& cache, const Query* queries, int count, const float* weights, int stride,
                     HeadSums* sums) {
  WholePages pages[kMaxQueries];
  int last = 0;
  for (int q = 0; q < count; ++q) pages[q] = whole_pages_of(queries[q]), last = larger(last, pages[q].stored_end);
  const auto stored = [&](int page) { return value_of<false>(cache, page * kPageTokens); };
  for (int first = 0, end; first < last; first = end) {
    unsigned takers = 0;
    end = last;
    for (int q = 0; q < count; ++q) {
      if (first >= pages[q].stored_end) continue;
      const bool takes = first >= pages[q].first;
      takers |= unsigned(takes) << q;
      end = smaller(end, takes ? pages[q].stored_end : pages[q].first);
    }
    if (takers) add_pages_on_amx(cache, takers, first, end, stored, weights, stride, sums);
  }

  alignas(64) char copies[kPageTokens * kMaxHeadDim * 2];
  const int value_bytes = cache.value_width * 2;
  for (int q = 0; q < count; ++q) {
    const auto gathered = [&](int page) {
      for (int token = 0; token < kPageTokens; ++token) {
        const char* value = value_of<false>(cache, slot_of(queries[q], page * kPageTokens + token));
        for (int at = 0; at < value_bytes; at += sizeof(Words)) store(copies + token * value_bytes + at, load<Words>(value + at));
      }
      publish(copies);
      return copies;
    };
    if (pages[q].stored_end < pages[q].end) {
      add_pages_on_amx(cache, 1u << q, pages[q].stored_end, pages[q].end, gathered, weights, stride, sums);
    }
  }
}

void attend_on_amx(const HeadCache& cache, const Query* queries, int count, float scale, float* scores, int stride) {
  const AmxRegisters registers(count);
  const auto [first_page, pages] = pages_read_by(queries, count);
  score_on_amx(cache, queries, count, first_page, pages, scale * kLog2E, scores, stride);
  float totals[kMaxQueries];
  alignas(64) HeadSums sums[kMaxQueries];
  for (int q = 0; q < count; ++q) {
    totals[q] = to_rounded_weights(queries[q], scores + q * stride);
    sum_outside_whole_pages(cache, queries[q], scores + q * stride, sums[q]);
  }
  add_whole_pages(cache, queries, count, scores, stride, sums);
  for (int q = 0; q < count; ++q) {
    const float share = 1 / totals[q];
    for (int at = 0; at < cache.head_dim; at += kLanes) store(queries[q].out + at, load(sums[q] + at) * share);
  }
}
#endif

}  // namespace
}  // namespace foredraft
