// Packs a weight matrix in panels, and holds it.
#pragma once

#include "buffer.h"
#include "dispatch.h"
#include "packed_matrix.h"

namespace foredraft {

// Mirrors foredraft_engine.quantised.Quantised. A bfloat16 matrix has only values.
struct Weights {
  Format format;
  int outputs, inputs;
  const void* values;              // [outputs][inputs]: two bytes each for bfloat16, and otherwise one.
  const float* scales = nullptr;   // [outputs][groups].
  const uint8_t* zeros = nullptr;  // Likewise, for int4.
  int group = 0;                   // The inputs that share a scale.
};

class Matrix : public PackedMatrix {
 public:
  // `bias` has a value for each output, or none.
  Matrix(Device& device, const Weights& weights, std::vector<float> bias = {});
  Matrix(const Matrix&) = delete;

  // Unpacks one output's weights, so that a tied embedding needs no second copy.
  void read_output(int output, float* out) const;

 private:
  template <Format kFormat>
  void pack_output(int output, const Weights& weights);
  void pack_aligned(Device& device, const Weights& weights);
  int shift(int input) const;
  float scale(int output, int at) const;

  bool bytes_in_order_;
  struct {
    Buffer<uint32_t> words;
    Buffer<Stray> strays;
    std::vector<float> scales, bias;
    std::vector<uint32_t> zeros, exponents;
    std::vector<size_t> first_strays;
  } held_;
};

}  // namespace foredraft
