// The product with bfloat16 weights that were aligned to 16-bit integers (see alignment.h). AVX2 multiplies
// those faster than floats. The weights that were set aside are added afterwards, as floats.
#pragma once

#include "blocks.h"
#include "kernels.h"
#include "quantised_matmul.h"
#include "simd.h"

namespace foredraft {
namespace {

#if !defined(__AVX2__) || defined(__AVX512F__)
constexpr bool kAlignsWeights = false;
constexpr auto stack_rows = nullptr;

void multiply_aligned_panels(const MatmulTask&) { __builtin_trap(); }
#else
constexpr bool kAlignsWeights = true;
static_assert(kStackRows == 2 * kLanes);

// The weight in every lane. Left to itself, the compiler goes through an integer register.
INLINE Floats weight_of(const Stray& stray) {
  Words words;
  asm("vbroadcastss %1, %0" : "=x"(words) : "m"(stray));
  return high_half(words);
}

INLINE void transpose(Floats (&square)[kLanes]) {
  Floats pairs[kLanes], quads[kLanes];
  UNROLL for (int at = 0; at < kLanes; at += 2) {
    pairs[at] = _mm256_unpacklo_ps(square[at], square[at + 1]);
    pairs[at + 1] = _mm256_unpackhi_ps(square[at], square[at + 1]);
  }
  UNROLL for (int at = 0; at < kLanes; at += 2) {
    const int from = at / 4 * 4 + at / 2 % 2;
    quads[at] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[at + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  UNROLL for (int at = 0; at < kLanes / 2; ++at) {
    square[at] = _mm256_permute2f128_ps(quads[at], quads[at + 4], 0x20);
    square[at + 4] = _mm256_permute2f128_ps(quads[at], quads[at + 4], 0x31);
  }
}

// The floats for each input in a stack. Narrow stacks stay in the first-level cache.
INLINE int stack_width(int rows) { return rows <= 2 ? rows : rows <= 4 ? 4 : rows <= kLanes ? kLanes : kStackRows; }

// Whole vectors are stored and loaded, so one input's spare lanes overlap the next inputs.
void stack_rows(const float* in, int rows, int depth, float* stack) {
  const int width = stack_width(rows);
  for (int first = 0; first < depth; first += kLanes) {
    for (int row = 0; row < rows; row += kLanes) {
      Floats square[kLanes];
      UNROLL for (int at = 0; at < kLanes; ++at) {
        square[at] = row + at < rows ? load(in + size_t(row + at) * depth + first) : Floats{};
      }
      transpose(square);
      UNROLL for (int at = 0; at < kLanes; ++at) store(stack + (first + at) * width + row, square[at]);
    }
  }
}

// Scales a panel's sums and adds its strays' products, for the stack that starts at `first_row`.
template <int kWidth = kStackRows>
void add_strays(const MatmulTask& task, int panel, int first_row) {
  if constexpr (kWidth > 1) {
    if (stack_width(task.rows - first_row) < kWidth) return add_strays<kWidth / 2>(task, panel, first_row);
  }
  constexpr int kVectors = kWidth > kLanes ? 2 : 1;
  constexpr int kFloatsAhead = 512;
  Floats products[kPanel][kVectors];
  UNROLL for (int column = 0; column < kPanel; ++column) {
    UNROLL for (int v = 0; v < kVectors; ++v) products[column][v] = Floats{};
    keep_order();
  }
  const float* inputs = task.stacks + size_t(first_row) * task.depth;
  const Stray* const end = task.strays + task.first_strays[panel + 1];
  _Pragma("GCC unroll 4") for (const Stray* stray = task.strays + task.first_strays[panel]; stray < end; ++stray) {
    const Floats weight = weight_of(*stray);
    inputs += size_t(stray->skip) * kWidth;
    if constexpr (kWidth >= kLanes) __builtin_prefetch(inputs + kFloatsAhead);
    Floats* const product = products[stray->column];
    UNROLL for (int v = 0; v < kVectors; ++v) product[v] = multiply_add(weight, load(inputs + v * kLanes), product[v]);
  }
  for (int v = 0, row = first_row; v < kVectors; ++v, row += kLanes) {
    for (int first = 0; first < kPanel; first += kLanes) {
      Floats square[kLanes];
      UNROLL for (int at = 0; at < kLanes; ++at) square[at] = products[first + at][v];
      transpose(square);
      const Floats scales = load(task.scales + panel * kPanel + first);
      float* sums = task.sums + (size_t(panel) * task.rows + row) * kPanel + first;
      UNROLL for (int at = 0; at < kLanes; ++at) {
        if (row + at < task.rows) store(sums + at * kPanel, multiply_add(load(sums + at * kPanel), scales, square[at]));
      }
    }
  }
}

// Each block of a panel fetches its share of the panel's strays.
INLINE void prefetch_strays(const MatmulTask& task, const Visit& at) {
  const size_t first = task.first_strays[at.panel], count = task.first_strays[at.panel + 1] - first;
  const size_t end = first + count * (at.first_input + at.inputs) / task.depth;
  for (size_t stray = first + count * at.first_input / task.depth; stray < end; stray += kLine / sizeof(Stray)) {
    __builtin_prefetch(task.strays + stray, 0, 2);
  }
}

void multiply_aligned_panels(const MatmulTask& task) {
  const Blocks blocks(task, kSlices);
  blocks.for_each([&](const Visit& at) {
    if (at.tile == 0) prefetch_strays(task, at);
    multiply_visit<Format::int16>(task, blocks, at);
  });
  for (int row = 0; row < task.rows; row += kStackRows) {
    for (int panel = 0; panel < task.panels; ++panel) add_strays(task, panel, row);
  }
}
#endif

}  // namespace
}  // namespace foredraft
