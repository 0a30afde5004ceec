// Gated DeltaNet: S = decay * S + k * u, with u = beta * (v - decay * S'k), and the output S'q of the new S.
//
// S's columns are independent, so a tile of them stays in L1 for all of a segment's rows. The output follows from the
// old S as decay * S'q + (k.q) * u. So one pass over a tile applies a row and reads for the next, and a leaf only reads.
#pragma once

#include "activations.h"
#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

constexpr int kDeltaVectors = kDeltaColumns / kLanes;
// Interleaved sums over the keys, which hide the latency of the additions.
constexpr int kDeltaWays = kLanes / 4;

INLINE float dot(const float* first, const float* second, int count) {
  Floats sum{};
  for (int at = 0; at < count; at += kLanes) sum = multiply_add(load(first + at), load(second + at), sum);
  return sum_lanes(sum);
}

INLINE void normalize(float* head, int count, float length) {
  constexpr float kEpsilon = 1e-6f;
  const float scale = length / __builtin_sqrtf(dot(head, head, count) + kEpsilon);
  for (int at = 0; at < count; at += kLanes) store(head + at, load(head + at) * scale);
}

float convolve_delta(const DeltaConvolution& task, const float* const* taps, float* out) {
  for (int at = 0; at < task.channels; at += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < task.width; ++tap) {
      sum = multiply_add(load(taps[tap] + at), load(task.weights + tap * task.channels + at), sum);
    }
    store(out + at, gated(Activation::silu, sum, splat(1)));
  }
  normalize(out, task.keys, task.query_scale);
  normalize(out + task.keys, task.keys, 1);
  return dot(out, out + task.keys, task.keys);
}

// `update` is the applied row's u, and becomes that of the row that is read.
template <bool kApplies, bool kReads>
INLINE void pass_over_tile(const DeltaTask& task, const DeltaPass& pass, Floats* update, const char*& ahead,
                           const char* ahead_end) {
  const int keys = task.keys;
  const float* from = task.tiles + pass.from * keys * kDeltaColumns;
  float* to = task.tiles + pass.to * keys * kDeltaColumns;
  const float* applied_key = kApplies ? task.rows[pass.applied].query + keys : nullptr;
  const float* query = kReads ? task.rows[pass.read].query : nullptr;
  const Floats decay = splat(kApplies ? task.rows[pass.applied].decay : 0);
  Floats recalled[kDeltaWays][kDeltaVectors] = {}, answered[kDeltaWays][kDeltaVectors] = {};
  for (int first = 0; first < keys; first += kDeltaWays) {
    // Spread over two passes, which is all that decoding makes.
    if (ahead < ahead_end) {
      UNROLL for (int line = 0; line < (kDeltaWays + 1) / 2; ++line, ahead += 64) __builtin_prefetch(ahead, 0, 2);
    }
    UNROLL for (int way = 0; way < kDeltaWays; ++way) {
      const int key = first + way;
      const Floats written = splat(kApplies ? applied_key[key] : 0);
      const Floats sought = splat(kReads ? query[keys + key] : 0), asked = splat(kReads ? query[key] : 0);
      UNROLL for (int part = 0; part < kDeltaVectors; ++part) {
        const int at = key * kDeltaColumns + part * kLanes;
        Floats state = load(from + at);
        if constexpr (kApplies) store(to + at, state = multiply_add(written, update[part], state * decay));
        if constexpr (kReads) {
          recalled[way][part] = multiply_add(state, sought, recalled[way][part]);
          answered[way][part] = multiply_add(state, asked, answered[way][part]);
        }
      }
    }
  }
  if constexpr (kReads) {
    const DeltaRow& row = task.rows[pass.read];
    UNROLL for (int part = 0; part < kDeltaVectors; ++part) {
      Floats recall = recalled[0][part], answer = answered[0][part];
      UNROLL for (int way = 1; way < kDeltaWays; ++way) recall += recalled[way][part], answer += answered[way][part];
      const int at = task.column + part * kLanes;
      update[part] = row.beta * (load(row.value + at) - row.decay * recall);
      store(row.value + at, multiply_add(splat(row.overlap), update[part], row.decay * answer));
    }
  }
}

void recur_delta(const DeltaTask& task) {
  Floats update[kDeltaVectors] = {};
  const char *ahead = task.next, *end = ahead ? ahead + task.keys * kDeltaColumns * sizeof(float) : nullptr;
  for (const DeltaPass* pass = task.passes; pass < task.passes + task.pass_count; ++pass) {
    if (pass->applied < 0) {
      pass_over_tile<false, true>(task, *pass, update, ahead, end);
    } else if (pass->read < 0) {
      pass_over_tile<true, false>(task, *pass, update, ahead, end);
    } else {
      pass_over_tile<true, true>(task, *pass, update, ahead, end);
    }
  }
}

}  // namespace
}  // namespace foredraft
