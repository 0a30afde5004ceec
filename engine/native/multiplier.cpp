#include "multiplier.h"

#include <algorithm>

namespace foredraft {
namespace {

// Splits a matrix's panels evenly over a whole number of tasks for each thread.
struct PanelSplit {
  PanelSplit(const Matrix& matrix, int threads)
      : panels(matrix.panels),
        tasks(std::min(panels, round_up(count_tiles(panels, task_panels(matrix.format)), threads))) {}
  int first_panel(int task) const { return share_start(panels, tasks, task); }

  int panels, tasks;
};

}  // namespace

void Multiplier::multiply(const float* in, int rows, const Matrix& matrix, const Matrix& next, Epilogue epilogue,
                          float* out, int out_stride, const LoraProduct* lora) {
  const Kernels& kernels = device_.kernels;
  const int threads = device_.pool.size();
  if (rows == 0) return;

  packed_.reserve(size_t(rows) * matrix.depth);
  const int tiles = count_tiles(rows, kernels.tile_rows(matrix.format, matrix.depth));
  const int stacks = matrix.format == Format::int16 ? count_tiles(rows, kStackRows) : 0;
  stacks_.reserve(size_t(stacks) * kStackRows * matrix.depth);
  device_.pool.run(tiles + stacks + (lora ? lora->shrink_tasks() : 0), [&](int tile, int) {
    if (tile >= tiles + stacks) return lora->shrink(tile - tiles - stacks);
    if (tile >= tiles) {
      const int row = (tile - tiles) * kStackRows;
      const size_t at = size_t(row) * matrix.depth;
      return kernels.stack_rows(in + at, std::min(kStackRows, rows - row), matrix.depth, stacks_.data() + at);
    }
    const int row = share_start(rows, tiles, tile), end = share_start(rows, tiles, tile + 1);
    const size_t at = size_t(row) * matrix.depth;
    kernels.pack(matrix.format, in + at, end - row, matrix.depth, matrix.span, packed_.data() + at);
  });

  const size_t sums_each = size_t(scratch_rows(rows)) * task_panels(matrix.format) * kPanel;
  sums_.reserve(threads * sums_each);
  const PanelSplit split(matrix, threads), next_split(next, threads);
  device_.pool.run(split.tasks, [&](int task, int thread) {
    const int first = split.first_panel(task), end = split.first_panel(task + 1);
    const bool share_continues = share_start(split.tasks, threads, thread) <= task &&
                                 task + 1 < share_start(split.tasks, threads, thread + 1);
    const int next_first = next_split.first_panel(share_start(next_split.tasks, threads, thread));
    kernels.matmul({
        .format = matrix.format,
        .epilogue = epilogue,
        .weights = matrix.panel(first),
        .scales = matrix.scales(first),
        .zeros = matrix.zeros(first),
        .bias = matrix.bias(first),
        .group = matrix.group,
        .groups = matrix.groups,
        .span = matrix.span,
        .strays = matrix.strays(),
        .first_strays = matrix.first_strays(first),
        .stacks = stacks_.data(),
        .panels = end - first,
        .depth = matrix.depth,
        .packed = packed_.data(),
        .rows = rows,
        .out = out + first * (epilogue == Epilogue::swiglu ? kPanel / 2 : kPanel),
        .out_stride = out_stride,
        .sums = sums_.data() + thread * sums_each,
        .next = share_continues ? matrix.panel(end) : next.panel(next_first),
        .next_panel_words = share_continues ? matrix.panel_words : next.panel_words,
        .many_streams = device_.many_streams,
        .deltas = lora ? lora->expand(first, end, thread) : nullptr,
        .adapted = lora ? lora->adapted() : nullptr,
    });
  });
}

void Multiplier::multiply_alone(const float* in, int rows, const Matrix& matrix, float* out) {
  ThreadPool::Shift shift(device_.pool);
  if (matrix.inputs != matrix.depth) {
    padded_.reserve(size_t(rows) * matrix.depth);
    for (size_t row = 0; row < size_t(rows); ++row) {
      float* to = padded_.data() + row * matrix.depth;
      std::fill(std::copy_n(in + row * matrix.inputs, matrix.inputs, to), to + matrix.depth, 0.f);
    }
    in = padded_.data();
  }
  multiply(in, rows, matrix, matrix, Epilogue::store, out, matrix.panels * kPanel);
}

}  // namespace foredraft
