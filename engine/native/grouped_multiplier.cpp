#include "grouped_multiplier.h"

#include <algorithm>

namespace foredraft {
namespace {

// No tile or stack has more.
constexpr int kMostPackedRows = 16;

bool packs_alike(const Product& a, const Product& b) {
  return a.matrix.format == b.matrix.format && a.matrix.span == b.matrix.span && std::ranges::equal(a.rows, b.rows);
}

}  // namespace

void GroupedMultiplier::pack(const float* in, std::span<const Product> products) {
  const Kernels& kernels = device_.kernels;
  const size_t depth = products[0].matrix.depth;
  operands_.clear(), pack_tasks_.clear();
  Operand end{0, 0};
  for (int index = 0; index < int(products.size()); ++index) {
    const Product& product = products[index];
    // A single row is packed once for all its experts.
    if (index && packs_alike(product, products[index - 1])) {
      operands_.push_back(operands_.back());
      continue;
    }
    operands_.push_back(end);
    const int rows = int(product.rows.size());
    const int tiles = count_tiles(rows, kernels.tile_rows(product.matrix.format, int(depth)));
    for (int tile = 0; tile < tiles; ++tile) {
      pack_tasks_.push_back({index, share_start(rows, tiles, tile), share_start(rows, tiles, tile + 1), false});
    }
    end.packed += rows;
    for (int row = 0; product.matrix.format == Format::int16 && row < rows; row += kStackRows) {
      pack_tasks_.push_back({index, row, std::min(rows, row + kStackRows), true});
      end.stacks += kStackRows;
    }
  }

  packed_.reserve(end.packed * depth), stacks_.reserve(end.stacks * depth);
  gathered_.reserve(device_.pool.size() * kMostPackedRows * depth);
  device_.pool.run(int(pack_tasks_.size()), [&](int at, int thread) {
    const PackTask& task = pack_tasks_[at];
    const PackedMatrix& matrix = products[task.product].matrix;
    const int count = task.end - task.first;
    const auto rows = products[task.product].rows.subspan(task.first, count);
    const float* from = in + rows[0] * depth;
    if (rows.back() - rows[0] >= count) {
      float* gathered = gathered_.data() + thread * kMostPackedRows * depth;
      for (int row = 0; row < count; ++row) std::copy_n(in + rows[row] * depth, depth, gathered + row * depth);
      from = gathered;
    }
    const Operand& to = operands_[task.product];
    if (task.stack) {
      kernels.stack_rows(from, count, matrix.depth, stacks_.data() + (to.stacks + task.first) * depth);
    } else {
      kernels.pack(matrix.format, from, count, matrix.depth, matrix.span,
                   packed_.data() + (to.packed + task.first) * depth);
    }
  });
}

// Each thread gets the same share of every matrix, so that they finish together however the rows are spread.
void GroupedMultiplier::split_panels(std::span<const Product> products) {
  const int threads = device_.pool.size();
  panel_tasks_.clear();
  for (int thread = 0; thread < threads; ++thread) {
    for (int index = 0; index < int(products.size()); ++index) {
      const PanelSplit split(products[index].matrix, threads);
      const int end = share_start(split.tasks, threads, thread + 1);
      for (int task = share_start(split.tasks, threads, thread); task < end; ++task) {
        panel_tasks_.push_back({index, split.first_panel(task), split.first_panel(task + 1)});
      }
    }
  }
}

void GroupedMultiplier::multiply(const float* in, std::span<const Product> products, const PackedMatrix& next,
                                 Epilogue epilogue, int out_stride) {
  pack(in, products);
  split_panels(products);
  const int threads = device_.pool.size(), tasks = int(panel_tasks_.size());
  size_t sums_each = 0;
  for (const Product& product : products) {
    const size_t rows = scratch_rows(int(product.rows.size()));
    sums_each = std::max(sums_each, rows * task_panels(product.matrix.format) * kPanel);
  }
  sums_.reserve(threads * sums_each);
  const PanelSplit next_split(next, threads);
  device_.pool.run(tasks, [&](int at, int thread) {
    const auto [index, first, end] = panel_tasks_[at];
    const Product& product = products[index];
    const bool continues = share_start(tasks, threads, thread) <= at && at + 1 < share_start(tasks, threads, thread + 1);
    const PackedMatrix& following = continues ? products[panel_tasks_[at + 1].product].matrix : next;
    MatmulTask task = product.matrix.task(first, end);
    task.epilogue = epilogue;
    task.packed = packed_.data() + operands_[index].packed * task.depth;
    task.stacks = stacks_.data() + operands_[index].stacks * task.depth;
    task.rows = int(product.rows.size());
    task.out = product.out + first * (epilogue == Epilogue::gated ? kPanel / 2 : kPanel);
    task.out_stride = out_stride;
    task.sums = sums_.data() + thread * sums_each;
    task.next = following.panel(continues ? panel_tasks_[at + 1].first : next_split.first_panel_of(thread, threads));
    task.next_panel_words = following.panel_words;
    task.many_streams = device_.many_streams;
    device_.kernels.matmul(task);
  });
}

}  // namespace foredraft
