#include "multiplier.h"

#include <algorithm>

namespace foredraft {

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
    MatmulTask work = matrix.task(first, end);
    work.epilogue = epilogue;
    work.packed = packed_.data();
    work.stacks = stacks_.data();
    work.rows = rows;
    work.out = out + first * (epilogue == Epilogue::gated ? kPanel / 2 : kPanel);
    work.out_stride = out_stride;
    work.sums = sums_.data() + thread * sums_each;
    work.next = share_continues ? matrix.panel(end) : next.panel(next_split.first_panel_of(thread, threads));
    work.next_panel_words = share_continues ? matrix.panel_words : next.panel_words;
    work.many_streams = device_.many_streams;
    if (lora) work.deltas = lora->expand(first, end, thread), work.adapted = lora->adapted();
    kernels.matmul(work);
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
