// LoRA's two products. Both wait for memory, so each reads its weights in order, and once for a few rows.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

constexpr int kStripVectors = kStrip / kLanes;
constexpr int kShrinkRows = kRegisters / 8, kExpandRows = 8 / kStripVectors;

// Lanes are inputs, so that a low rank wastes none.
template <int kRows = kShrinkRows>
void shrink_tile(const ShrinkTask& task, int rank, const int* rows, int count) {
  if constexpr (kRows > 1) {
    if (count < kRows) return shrink_tile<kRows - 1>(task, rank, rows, count);
  }
  constexpr int kWordsAhead = 1024;
  const uint32_t* weights = task.a + size_t(rank) * task.depth / 2;
  const float* in[kRows];
  UNROLL for (int row = 0; row < kRows; ++row) in[row] = task.in + size_t(rows[row]) * task.depth;
  Floats sums[kRows][kRankTile] = {};
  for (int first = 0; first < task.depth; first += 2 * kStrip, weights += kRankTile * kStrip) {
    UNROLL for (int at = 0; at < kRankTile; ++at) __builtin_prefetch(weights + kWordsAhead + at * kStrip);
    UNROLL for (int lane = 0; lane < kStrip; lane += kLanes) {
      UNROLL for (int at = 0; at < kRankTile; ++at) {
        const Words words = load<Words>(weights + at * kStrip + lane);
        UNROLL for (int row = 0; row < kRows; ++row) {
          const float* inputs = in[row] + first + lane;
          sums[row][at] = multiply_add(low_half(words), load(inputs), sums[row][at]);
          sums[row][at] = multiply_add(high_half(words), load(inputs + kStrip), sums[row][at]);
        }
      }
    }
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    float* out = task.shrunk + size_t(rows[row]) * task.stride + rank;
    UNROLL for (int at = 0; at < kRankTile; ++at) out[at] = sum_lanes(sums[row][at]);
  }
}

void shrink(const ShrinkTask& task) {
  for (int rank = task.first_rank; rank < task.end_rank; rank += kRankTile) {
    for (int at = 0; at < task.count; at += kShrinkRows) shrink_tile(task, rank, task.rows + at, task.count - at);
  }
}

// Lanes are outputs.
template <int kRows = kExpandRows>
void expand_tile(const ExpandTask& task, const int* rows, int count) {
  if constexpr (kRows > 1) {
    if (count < kRows) return expand_tile<kRows - 1>(task, rows, count);
  }
  const float* shrunk[kRows];
  UNROLL for (int row = 0; row < kRows; ++row) shrunk[row] = task.shrunk + size_t(rows[row]) * task.stride;
  const uint32_t *weights = task.strips[0].weights, *ahead = task.next;
  for (int strip = 0; strip < task.strip_count; ++strip) {
    Floats sums[kRows][kStripVectors] = {};
    const int end = task.strips[strip].end_rank;
    for (int rank = task.strips[strip].first_rank; rank < end; rank += 2, weights += kStrip, ahead += kStrip) {
      __builtin_prefetch(ahead);
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const Words words = load<Words>(weights + v * kLanes);
        UNROLL for (int row = 0; row < kRows; ++row) {
          sums[row][v] = multiply_add(low_half(words), splat(shrunk[row][rank]), sums[row][v]);
          sums[row][v] = multiply_add(high_half(words), splat(shrunk[row][rank + 1]), sums[row][v]);
        }
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      float* out = task.deltas + (size_t(rows[row]) * task.strip_count + strip) * kStrip;
      UNROLL for (int v = 0; v < kStripVectors; ++v) store(out + v * kLanes, sums[row][v]);
    }
  }
}

void expand(const ExpandTask& task) {
  for (int at = 0; at < task.count; at += kExpandRows) expand_tile(task, task.rows + at, task.count - at);
}

}  // namespace
}  // namespace foredraft
