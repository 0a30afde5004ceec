#include "matrix.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <type_traits>

#include "alignment.h"

namespace foredraft {
namespace {

float widen_fp8(uint8_t bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  const float size = exponent ? std::ldexp(float(8 + fraction), exponent - 10) : std::ldexp(float(fraction), -9);
  return bits & 0x80 ? -size : size;
}

int checked_group(const Weights& weights) {
  const int depth = round_up(weights.inputs, kPanel);
  if (depth == 0) throw std::invalid_argument("a matrix needs inputs");
  if (weights.format == Format::bfloat16) return depth;
  if (!weights.scales) throw std::invalid_argument("quantised weights need scales");
  if (weights.format == Format::int4 && !weights.zeros) throw std::invalid_argument("int4 weights need zero points");
  if (weights.group >= weights.inputs) return depth;
  if (weights.format == Format::int8) throw std::invalid_argument("int8 weights have one scale for each output");
  if (weights.group < 1 || weights.group % kPanel) throw std::invalid_argument("a group must be a multiple of 32");
  return weights.group;
}

Format stored_format(const Device& device, const Weights& weights) {
  const bool aligned = weights.format == Format::bfloat16 && device.kernels.aligns_weights &&
                       aligns_well(static_cast<const uint16_t*>(weights.values), weights.outputs, weights.inputs);
  return aligned ? Format::int16 : weights.format;
}

}  // namespace

Matrix::Matrix(Device& device, const Weights& weights, std::vector<float> bias)
    : format(stored_format(device, weights)),
      outputs(weights.outputs),
      inputs(weights.inputs),
      depth(round_up(inputs, kPanel)),
      panels(count_tiles(outputs, kPanel)),
      group(checked_group(weights)),
      groups(format == Format::bfloat16 ? 0 : count_tiles(inputs, group)),
      span(groups == 0 ? kPanel : groups == 1 ? kMaxSpan : std::gcd(group, kMaxSpan)),
      panel_words(size_t(depth) / inputs_per_word(format) * kPanel),
      bytes_in_order_(format == Format::int8 && device.kernels.byte_products),
      words_(panels * panel_words),
      scales_(size_t(panels) * groups * kPanel),
      bias_(std::move(bias)),
      zeros_(format == Format::int4 ? size_t(panels) * zero_words(groups) * kPanel : 0) {
  if (!bias_.empty()) {
    if (int(bias_.size()) != outputs) throw std::invalid_argument("the bias must have a value for each output");
    bias_.resize(panels * kPanel);
  }
  ThreadPool::Shift shift(device.pool);
  if (format == Format::int16) {
    pack_aligned(device, weights);
    return;
  }
  device.pool.run(panels, [&](int panel, int) {
    for (int output = panel * kPanel; output < std::min(outputs, (panel + 1) * kPanel); ++output) {
      switch (format) {
        case Format::bfloat16: pack_output<Format::bfloat16>(output, weights); break;
        case Format::int8: pack_output<Format::int8>(output, weights); break;
        case Format::fp8: pack_output<Format::fp8>(output, weights); break;
        case Format::int4: pack_output<Format::int4>(output, weights); break;
        case Format::int16: break;
      }
    }
  });
}

void Matrix::pack_aligned(Device& device, const Weights& weights) {
  std::vector<std::vector<Stray>> found(panels);
  // No exception may leave a task.
  std::atomic<bool> out_of_memory = false;
  device.pool.run(panels, [&](int panel, int) {
    const size_t first = size_t(panel) * kPanel;
    try {
      found[panel] = align_panel(static_cast<const uint16_t*>(weights.values) + first * inputs,
                                 std::min(kPanel, outputs - int(first)), inputs, words_.data() + panel * panel_words,
                                 scales_.data() + first);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
  first_strays_ = {0};
  for (const auto& some : found) first_strays_.push_back(first_strays_.back() + some.size());
  strays_ = Buffer<Stray>(first_strays_.back());
  for (int panel = 0; panel < panels; ++panel) std::ranges::copy(found[panel], strays_.data() + first_strays_[panel]);
}

int Matrix::shift(int input) const { return bytes_in_order_ ? input * 8 : paired_shift(format, input); }

// Padded inputs are zero, so it does not matter that an int4 weight of 0 is not.
template <Format kFormat>
void Matrix::pack_output(int output, const Weights& weights) {
  using Value = std::conditional_t<kFormat == Format::bfloat16, uint16_t, uint8_t>;
  constexpr int kInputs = inputs_per_word(kFormat);
  constexpr uint32_t kMask = (1u << 32 / kInputs) - 1;
  const size_t panel = output / kPanel, column = output % kPanel;
  const int count = inputs;
  const Value* values = static_cast<const Value*>(weights.values) + size_t(output) * count;
  int shifts[kInputs];
  for (int at = 0; at < kInputs; ++at) shifts[at] = shift(at);
  uint32_t* words = words_.data() + panel * panel_words + column;
  for (int first = 0; first < count; first += kInputs, words += kPanel) {
    uint32_t word = 0;
    for (int at = 0; at < kInputs && first + at < count; ++at) word |= (values[first + at] & kMask) << shifts[at];
    *words = word;
  }
  for (int at = 0; at < groups; ++at) {
    const size_t given = size_t(output) * groups + at;
    scales_[(panel * groups + at) * kPanel + column] = weights.scales[given];
    if (kFormat != Format::int4) continue;
    zeros_[(panel * zero_words(groups) + at / 8) * kPanel + column] |= (weights.zeros[given] & kMask) << at % 8 * 4;
  }
}

void Matrix::read_output(int output, float* out) const {
  const int index = output / kPanel, column = output % kPanel, per_word = inputs_per_word(format);
  const uint32_t* words = panel(index) + column;
  float* const start = out;
  for (int first = 0; first < inputs; first += per_word, words += kPanel) {
    const int at = first / group;
    for (int input = 0; input < std::min(per_word, inputs - first); ++input, ++out) {
      const uint32_t bits = *words >> shift(input);
      switch (format) {
        case Format::bfloat16: *out = std::bit_cast<float>(bits << 16); continue;
        case Format::int16: *out = int16_t(bits); break;
        case Format::int8: *out = int8_t(bits); break;
        case Format::fp8: *out = widen_fp8(uint8_t(bits)); break;
        case Format::int4: *out = int(bits & 15) - int(zeros(index)[at / 8 * kPanel + column] >> at % 8 * 4 & 15); break;
      }
      *out *= scales(index)[at * kPanel + column];
    }
  }
  if (const size_t* first = first_strays(index)) {
    restore_strays({strays() + first[0], strays() + first[1]}, column, start);
  }
}

}  // namespace foredraft
