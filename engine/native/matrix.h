// A weight matrix, packed in panels.
#pragma once

#include "buffer.h"
#include "dispatch.h"

namespace foredraft {

class Matrix {
 public:
  // `weights` is bfloat16, [outputs][inputs]. `bias` has a value for each output, or none.
  Matrix(Device& device, const uint16_t* weights, int outputs, int inputs, Format format, std::vector<float> bias = {});

  const uint32_t* panel(int index) const { return words_.data() + index * panel_words; }
  const float* scales(int panel) const { return format == Format::int8 ? scales_.data() + panel * kPanel : nullptr; }
  const float* bias(int panel) const { return bias_.empty() ? nullptr : bias_.data() + panel * kPanel; }
  // Unpacks one output's weights, so that a tied embedding needs no second copy.
  void read_output(int output, float* out) const;

  const Format format;
  const int outputs, inputs, depth, panels;
  const size_t panel_words;

 private:
  void pack_output(int output, const uint16_t* weights);

  const bool byte_products_;
  Buffer<uint32_t> words_;
  std::vector<float> scales_, bias_;
};

}  // namespace foredraft
