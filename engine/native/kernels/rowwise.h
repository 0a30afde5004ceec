// Kernels that work on one row.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

// The row is zero from `width` to `stride`.
void rms_norm(const float* in, const float* weight, int width, int stride, float epsilon, float* out) {
  Floats squares{};
  for (int at = 0; at < stride; at += kLanes) squares = multiply_add(load(in + at), load(in + at), squares);
  const float scale = 1.f / __builtin_sqrtf(sum_lanes(squares) / float(width) + epsilon);
  for (int at = 0; at < stride; at += kLanes) store(out + at, load(in + at) * scale * load(weight + at));
}

void rotate(float* __restrict head, const float* __restrict turn, int rotary_dim) {
  const int half = rotary_dim / 2;
  for (int at = 0; at < half; ++at) {
    const float first = head[at], second = head[at + half];
    head[at] = first * turn[at] - second * turn[at + half];
    head[at + half] = second * turn[at] + first * turn[at + half];
  }
}

INLINE Floats load_padded(const float* values, int count) {
  if (count >= kLanes) return load(values);
  Floats vector = splat(-kInfinity);
  for (int lane = 0; lane < count; ++lane) vector[lane] = values[lane];
  return vector;
}

float maximum(const float* values, int count) {
  const auto greater = [](Floats vector, Floats best) { return vector > best ? vector : best; };
  // Several chains hide the comparison's latency.
  constexpr int kChains = 4;
  Floats chains[kChains], best = splat(-kInfinity);
  UNROLL for (int chain = 0; chain < kChains; ++chain) chains[chain] = best;
  int at = 0;
  for (; at + kChains * kLanes <= count; at += kChains * kLanes) {
    UNROLL for (int chain = 0; chain < kChains; ++chain) {
      chains[chain] = greater(load(values + at + chain * kLanes), chains[chain]);
    }
  }
  for (; at < count; at += kLanes) best = greater(load_padded(values + at, count - at), best);
  UNROLL for (int chain = 0; chain < kChains; ++chain) best = greater(chains[chain], best);
  float result = -kInfinity;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) result = best[lane] > result ? best[lane] : result;
  return result;
}

float sum_exp(const float* values, int count, float shift, float scale) {
  Floats sum{};
  for (int at = 0; at < count; at += kLanes) sum += exponential((load_padded(values + at, count - at) - shift) * scale);
  return sum_lanes(sum);
}

int find_at_least(const float* values, int count, float floor, int32_t* indices) {
  int found = 0;
  for (int at = 0; at < count; at += kLanes) {
    if (!any(load_padded(values + at, count - at) >= floor)) continue;
    for (int index = at; index < smaller(at + kLanes, count); ++index) {
      indices[found] = index;
      found += values[index] >= floor;
    }
  }
  return found;
}

}  // namespace
}  // namespace foredraft
