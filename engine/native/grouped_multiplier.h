// Spreads many small matrix products over a device's threads, which meet as often as for one.
#pragma once

#include <span>
#include <vector>

#include "buffer.h"
#include "dispatch.h"
#include "packed_matrix.h"

namespace foredraft {

struct Product {
  PackedMatrix matrix;
  std::span<const int> rows;  // Of the input, rising.
  float* out;                 // For those rows, one after the other.
};

class GroupedMultiplier {
 public:
  explicit GroupedMultiplier(Device& device) : device_(device) {}

  // Runs during a Shift. The matrices have one shape and any formats. `next` is the matrix to prefetch.
  void multiply(const float* in, std::span<const Product> products, const PackedMatrix& next, Epilogue epilogue,
                int out_stride);

 private:
  // Where a product's activations are packed, counted in rows.
  struct Operand {
    size_t packed, stacks;
  };
  struct PackTask {
    int product, first, end;
    bool stack;
  };
  struct PanelTask {
    int product, first, end;
  };

  void pack(const float* in, std::span<const Product> products);
  void split_panels(std::span<const Product> products);

  Device& device_;
  std::vector<Operand> operands_;
  std::vector<PackTask> pack_tasks_;
  std::vector<PanelTask> panel_tasks_;
  Buffer<float> gathered_, packed_, stacks_, sums_;
};

}  // namespace foredraft
