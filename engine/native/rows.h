// The values of a step.
#pragma once

#include <algorithm>

#include "buffer.h"
#include "dispatch.h"

namespace foredraft {

// `width` floats for each row, zero-padded to whole panels.
struct Register {
  int width, stride, rows = 0;
  Buffer<float> values;

  float* row(int index) const { return values.data() + size_t(index) * stride; }

  // Growing loses the contents.
  Register& resize(int count) {
    rows = count;
    values.reserve(size_t(count) * stride);
    return *this;
  }
};

template <typename Work>
void for_each_row(ThreadPool& pool, int rows, const Work& work) {
  // Below this, handing rows to another thread costs more than it saves.
  constexpr int kRowsPerTask = 8;
  pool.run(count_tiles(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) work(row);
  });
}

}  // namespace foredraft
