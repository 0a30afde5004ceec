// The product with int8 weights, on CPUs that multiply bytes. Activations are rounded to int8 in
// groups of one row's inputs, so no scale spans rows.
#pragma once

#include "blocks.h"
#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

#if !defined(__AVX512VNNI__)
constexpr bool kByteProducts = false;
#else
constexpr bool kByteProducts = true;

constexpr int kGroupInputs = 32, kGroupWords = kGroupInputs / 4;

// A tile's groups lie as [group][row].
struct Group {
  int32_t words[kGroupWords];
  // Cancels the 128 that makes the weights unsigned.
  int32_t offset;
  float scale;
};
static_assert(kPanel % kGroupInputs == 0 && sizeof(Group) <= kGroupInputs * sizeof(float));

void round_to_byte_groups(const float* in, int rows, int depth, float* packed) {
  Group* group = reinterpret_cast<Group*>(packed);
  for (int first = 0; first < depth; first += kGroupInputs) {
    for (int row = 0; row < rows; ++row, ++group) {
      const Floats low = load(in + size_t(row) * depth + first), high = load(in + size_t(row) * depth + first + kLanes);
      const float peak = _mm512_reduce_max_ps(_mm512_max_ps(_mm512_abs_ps(low), _mm512_abs_ps(high)));
      const float steps = peak > 0 ? 127 / peak : 0;
      const __m512i halves[] = {_mm512_cvtps_epi32(low * steps), _mm512_cvtps_epi32(high * steps)};
      store(group->words, _mm512_cvtsepi32_epi8(halves[0]));
      store(group->words + kGroupWords / 2, _mm512_cvtsepi32_epi8(halves[1]));
      group->offset = int32_t(0u - 128u * _mm512_reduce_add_epi32(_mm512_add_epi32(halves[0], halves[1])));
      group->scale = peak / 127;
    }
  }
}

constexpr int kByteVectors = kPanel / kLanes;

template <int kRows>
INLINE void add_groups(const __m512i* columns, const Group* groups, float* sums) {
  __m512i exact[kRows][kByteVectors];
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kByteVectors; ++v) exact[row][v] = _mm512_set1_epi32(groups[row].offset);
  }
  UNROLL for (int word = 0; word < kGroupWords; ++word) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      const __m512i inputs = _mm512_set1_epi32(groups[row].words[word]);
      UNROLL for (int v = 0; v < kByteVectors; ++v) {
        exact[row][v] = _mm512_dpbusd_epi32(exact[row][v], columns[word * kByteVectors + v], inputs);
      }
    }
    keep_order();
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kByteVectors; ++v) {
      float* sum = sums + row * kPanel + v * kLanes;
      store(sum, multiply_add(_mm512_cvtepi32_ps(exact[row][v]), splat(groups[row].scale), load(sum)));
    }
  }
}

// A group's weights stay in registers while the rows pass, several at once to hide the products' latency.
void multiply_groups(const Visit& at, const Group* group, Prefetcher ahead) {
  const uint32_t* weights = at.weights;
  float* const sums = at.sums;
  const int rows = at.rows;
  if (at.first_input == 0) __builtin_memset(sums, 0, rows * kPanel * sizeof(float));
  for (int left = at.inputs; left > 0; left -= kGroupInputs, weights += kGroupWords * kPanel, group += rows) {
    __m512i columns[kGroupWords * kByteVectors];
    UNROLL for (int line = 0; line < kGroupWords * kByteVectors; ++line) {
      ahead.issue(line);
      columns[line] = __m512i(load<Words>(weights + line * kLanes) ^ 0x80808080u);
    }
    int row = 0;
    for (; row + 4 <= rows; row += 4) add_groups<4>(columns, group + row, sums + row * kPanel);
    if (rows - row == 3) add_groups<3>(columns, group + row, sums + row * kPanel);
    if (rows - row == 2) add_groups<2>(columns, group + row, sums + row * kPanel);
    if (rows - row == 1) add_groups<1>(columns, group + row, sums + row * kPanel);
  }
}

void multiply_byte_panels(const MatmulTask& task) {
  const Blocks blocks(task, 1);
  blocks.for_each([&](const Visit& at) {
    const Group* tile = reinterpret_cast<const Group*>(task.packed + size_t(at.row) * task.depth);
    multiply_groups(at, tile + at.first_input / kGroupInputs * at.rows, blocks.prefetcher(at, 0));
    if (at.first_input + at.inputs < task.depth) return;
    for (int index = 0; index < at.rows * kPanel; index += kLanes) {
      store(at.sums + index, load(at.sums + index) * load(task.scales + at.panel * kPanel + index % kPanel));
    }
  });
}
#endif

}  // namespace
}  // namespace foredraft
