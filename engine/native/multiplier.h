// Spreads a matrix product over a device's threads.
#pragma once

#include "lora.h"
#include "matrix.h"

namespace foredraft {

class Multiplier {
 public:
  explicit Multiplier(Device& device) : device_(device) {}

  // Runs during a Shift. Rows of `in` are zero-padded to the matrix's depth, and those of `out` hold whole panels.
  // `next` is the matrix to prefetch. A `lora` has been planned for these rows.
  void multiply(const float* in, int rows, const Matrix& matrix, const Matrix& next, Epilogue epilogue, float* out,
                int out_stride, const LoraProduct* lora = nullptr);
  // One product outside any step. Rows of `in` are not padded.
  void multiply_alone(const float* in, int rows, const Matrix& matrix, float* out);

 private:
  Device& device_;
  Buffer<float> padded_, packed_, stacks_, sums_;
};

}  // namespace foredraft
