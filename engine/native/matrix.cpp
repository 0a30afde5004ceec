#include "matrix.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

namespace foredraft {
namespace {

// Kernels without byte products read an int8 weight from the top byte of a word.
constexpr float kTopByte = 1 << 24;

float widen(uint32_t bfloat16) { return std::bit_cast<float>(bfloat16 << 16); }

}  // namespace

Matrix::Matrix(Device& device, const uint16_t* weights, int outputs, int inputs, Format format,
               std::vector<float> bias)
    : format(format),
      outputs(outputs),
      inputs(inputs),
      depth(round_up(inputs, kPanel)),
      panels(count_tiles(outputs, kPanel)),
      panel_words(size_t(depth) / inputs_per_word(format) * kPanel),
      byte_products_(device.kernels.byte_products),
      words_(panels * panel_words),
      scales_(format == Format::int8 ? panels * kPanel : 0),
      bias_(std::move(bias)) {
  if (!bias_.empty()) {
    if (int(bias_.size()) != outputs) throw std::invalid_argument("the bias must have a value for each output");
    bias_.resize(panels * kPanel);
  }
  ThreadPool::Shift shift(device.pool);
  device.pool.run(panels, [&](int panel, int) {
    for (int output = panel * kPanel; output < std::min(outputs, (panel + 1) * kPanel); ++output) {
      pack_output(output, weights + size_t(output) * inputs);
    }
  });
}

void Matrix::pack_output(int output, const uint16_t* weights) {
  uint32_t* words = words_.data() + output / kPanel * panel_words + output % kPanel;
  const auto weight = [&](int input) -> uint32_t { return input < inputs ? weights[input] : 0; };
  if (format == Format::bfloat16) {
    for (int input = 0; input < inputs; input += 2, words += kPanel) *words = weight(input) | weight(input + 1) << 16;
    return;
  }
  uint32_t peak = 0;
  for (int input = 0; input < inputs; ++input) peak = std::max(peak, weight(input) & 0x7fff);
  if (peak == 0) return;
  const float steps_per_unit = 127 / widen(peak);
  scales_[output] = 1 / steps_per_unit / (byte_products_ ? 1 : kTopByte);
  for (int first = 0; first < inputs; first += 4, words += kPanel) {
    uint32_t word = 0;
    for (int input = first; input < first + 4; ++input) {
      // Those kernels read the earlier bytes as this one's fraction, so round with that fraction in place.
      word >>= 8;
      const float steps = widen(weight(input)) * steps_per_unit - (byte_products_ ? 0 : float(word) / kTopByte);
      word |= uint32_t(int(steps + 128.5f) - 128) << 24;
    }
    *words = word;
  }
}

void Matrix::read_output(int output, float* out) const {
  const uint32_t* words = panel(output / kPanel) + output % kPanel;
  for (int input = 0; input < inputs; ++input) {
    if (format == Format::bfloat16) {
      out[input] = widen(words[input / 2 * kPanel] >> (input % 2 * 16));
    } else {
      const int32_t top = int32_t(words[input / 4 * kPanel] << (24 - input % 4 * 8));
      out[input] = float(byte_products_ ? top >> 24 : top) * scales_[output];
    }
  }
}

}  // namespace foredraft
