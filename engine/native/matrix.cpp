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

float widen_fp4(uint32_t bits) {
  constexpr float kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return bits & 8 ? -kSizes[bits & 7] : kSizes[bits & 7];
}

// The smallest scale, 2^-127, is subnormal. Like every such number it counts as zero.
uint32_t exponent_of(float scale) { return std::bit_cast<uint32_t>(scale) >> 23; }

void check_mxfp4(const Weights& weights, int group, int groups) {
  if (group != kMxGroup) throw std::invalid_argument("MXFP4 weights have a scale for every 32 inputs");
  for (const float scale : std::span(weights.scales, size_t(weights.outputs) * groups)) {
    const uint32_t exponent = exponent_of(scale);
    if (exponent > UINT8_MAX || (exponent && exponent << 23 != std::bit_cast<uint32_t>(scale))) {
      throw std::invalid_argument("MXFP4 scales must be powers of two");
    }
  }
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

Matrix::Matrix(Device& device, const Weights& weights, std::vector<float> bias) {
  group = checked_group(weights);
  format = stored_format(device, weights);
  outputs = weights.outputs, inputs = weights.inputs;
  depth = round_up(inputs, kPanel), panels = count_tiles(outputs, kPanel);
  groups = format == Format::bfloat16 ? 0 : count_tiles(inputs, group);
  span = groups == 0 ? kPanel : groups == 1 ? kMaxSpan : std::gcd(group, kMaxSpan);
  panel_words = size_t(depth) / inputs_per_word(format) * kPanel;
  bytes_in_order_ = format == Format::int8 && device.kernels.byte_products;
  if (format == Format::mxfp4) check_mxfp4(weights, group, groups);
  if (!bias.empty() && int(bias.size()) != outputs) {
    throw std::invalid_argument("the bias must have a value for each output");
  }

  const size_t columns = size_t(panels) * kPanel;
  held_.words = Buffer<uint32_t>(panels * panel_words);
  held_.scales.resize(format == Format::mxfp4 ? 0 : columns * groups);
  held_.exponents.resize(format == Format::mxfp4 ? columns * exponent_words(groups) : 0);
  held_.zeros.resize(format == Format::int4 ? columns * zero_words(groups) : 0);
  held_.bias = std::move(bias);
  if (!held_.bias.empty()) held_.bias.resize(columns);
  words_ = {held_.words.data(), held_.words.size()};
  scales_ = held_.scales, exponents_ = held_.exponents, zeros_ = held_.zeros, bias_ = held_.bias;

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
        case Format::mxfp4: pack_output<Format::mxfp4>(output, weights); break;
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
  held_.first_strays = {0};
  for (const auto& some : found) held_.first_strays.push_back(held_.first_strays.back() + some.size());
  held_.strays = Buffer<Stray>(held_.first_strays.back());
  first_strays_ = held_.first_strays, strays_ = {held_.strays.data(), held_.strays.size()};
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
    if (kFormat == Format::mxfp4) {
      exponents_[(panel * exponent_words(groups) + at / 4) * kPanel + column] |= exponent_of(weights.scales[given])
                                                                                 << at % 4 * 8;
      continue;
    }
    scales_[(panel * groups + at) * kPanel + column] = weights.scales[given];
    if (kFormat != Format::int4) continue;
    zeros_[(panel * zero_words(groups) + at / 8) * kPanel + column] |= (weights.zeros[given] & kMask) << at % 8 * 4;
  }
}

float Matrix::scale(int output, int at) const {
  const size_t panel = output / kPanel, column = output % kPanel;
  if (format != Format::mxfp4) return scales_[(panel * groups + at) * kPanel + column];
  const uint32_t word = exponents_[(panel * exponent_words(groups) + at / 4) * kPanel + column];
  return std::bit_cast<float>((word >> at % 4 * 8 & 255) << 23);
}

void Matrix::read_output(int output, float* out) const {
  const int index = output / kPanel, column = output % kPanel, per_word = inputs_per_word(format);
  const MatmulTask ours = task(index, index + 1);
  const uint32_t* words = ours.weights + column;
  float* const start = out;
  for (int first = 0; first < inputs; first += per_word, words += kPanel) {
    const int at = first / group;
    const float factor = groups ? scale(output, at) : 1;
    for (int input = 0; input < std::min(per_word, inputs - first); ++input, ++out) {
      const uint32_t bits = *words >> shift(input);
      switch (format) {
        case Format::bfloat16: *out = std::bit_cast<float>(bits << 16); continue;
        case Format::int16: *out = int16_t(bits); break;
        case Format::int8: *out = int8_t(bits); break;
        case Format::fp8: *out = widen_fp8(uint8_t(bits)); break;
        case Format::int4: *out = int(bits & 15) - int(ours.zeros[at / 8 * kPanel + column] >> at % 8 * 4 & 15); break;
        case Format::mxfp4: *out = widen_fp4(bits); break;
      }
      *out *= factor;
    }
  }
  if (const size_t* first = ours.first_strays) {
    restore_strays({ours.strays + first[0], ours.strays + first[1]}, column, start);
  }
}

}  // namespace foredraft
