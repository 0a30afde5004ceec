// Turns finished sums into outputs.
#pragma once

#include "activations.h"
#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

INLINE int outputs_of_panel(const MatmulTask& task) { return task.epilogue == Epilogue::gated ? kPanel / 2 : kPanel; }

INLINE float* outputs_at(const MatmulTask& task, int panel, int row) {
  return task.out + size_t(row) * task.out_stride + panel * outputs_of_panel(task);
}

// `sums` holds one row of one panel.
INLINE void finish_row(const MatmulTask& task, int panel, int row, const float* sums) {
  const bool adapted = task.deltas && task.adapted[row];
  const auto sum_at = [&](int column) {
    Floats sum = load(sums + column);
    if (task.bias) sum += load(task.bias + panel * kPanel + column);
    if (adapted) sum += load(task.deltas + (size_t(row) * task.panels + panel) * kPanel + column);
    return sum;
  };
  const int width = outputs_of_panel(task);
  float* out = outputs_at(task, panel, row);
  for (int column = 0; column < width; column += kLanes) {
    Floats value = sum_at(column);
    if (task.epilogue == Epilogue::add) value += load(out + column);
    if (task.epilogue == Epilogue::gated) value = gated(task.activation, value, sum_at(column + width));
    store(out + column, value);
  }
}

void finish(const MatmulTask& task) {
  // Rows of outputs lie too far apart for the hardware to fetch ahead.
  constexpr int kRowsAhead = 6;
  for (int row = 0; row < task.rows; ++row) {
    for (int panel = 0; panel < task.panels; ++panel) {
      const float* later = outputs_at(task, panel, smaller(row + kRowsAhead, task.rows - 1));
      for (int column = 0; column < outputs_of_panel(task); column += kLanes) __builtin_prefetch(later + column, 1);
      finish_row(task, panel, row, task.sums + (size_t(panel) * task.rows + row) * kPanel);
    }
  }
}

}  // namespace
}  // namespace foredraft
