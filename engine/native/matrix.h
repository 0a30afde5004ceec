// A weight matrix, packed in panels.
#pragma once

#include "buffer.h"
#include "dispatch.h"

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

class Matrix {
 public:
  // `bias` has a value for each output, or none.
  Matrix(Device& device, const Weights& weights, std::vector<float> bias = {});

  const uint32_t* panel(int index) const { return words_.data() + index * panel_words; }
  const float* scales(int panel) const { return scales_.data() + size_t(panel) * groups * kPanel; }
  const uint32_t* zeros(int panel) const {
    return zeros_.empty() ? nullptr : zeros_.data() + size_t(panel) * zero_words(groups) * kPanel;
  }
  const float* bias(int panel) const { return bias_.empty() ? nullptr : bias_.data() + panel * kPanel; }
  const Stray* strays() const { return strays_.data(); }
  const size_t* first_strays(int panel) const { return first_strays_.empty() ? nullptr : first_strays_.data() + panel; }
  // Unpacks one output's weights, so that a tied embedding needs no second copy.
  void read_output(int output, float* out) const;

  const Format format;
  const int outputs, inputs, depth, panels;
  // See MatmulTask.
  const int group, groups, span;
  const size_t panel_words;

 private:
  template <Format kFormat>
  void pack_output(int output, const Weights& weights);
  void pack_aligned(Device& device, const Weights& weights);
  int shift(int input) const;

  const bool bytes_in_order_;
  Buffer<uint32_t> words_;
  Buffer<Stray> strays_;
  std::vector<float> scales_, bias_;
  std::vector<uint32_t> zeros_;
  std::vector<size_t> first_strays_;
};

}  // namespace foredraft
