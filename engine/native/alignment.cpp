#include "alignment.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace foredraft {
namespace {

constexpr int kIntegerBits = 15;
constexpr int kExponents = 256, kExponentBias = 127;
// A stray takes twice the memory of another weight, and several times the arithmetic.
constexpr int kWeightsPerStray = 32;
constexpr int kSampledOutputs = 64;

float widen(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

// The power of two that leaves about the fewest strays.
float choose_scale(const uint16_t* weights, int inputs) {
  std::array<int, kExponents> counts{};
  for (int at = 0; at < inputs; ++at) ++counts[weights[at] >> 7 & 0xff];
  // The integers hold every weight of their top 8 exponents, half of the next, a quarter of the next, and so on.
  int best_top = kExponentBias;
  float most = 0, whole = 0, partial = 0;
  for (int top = 1; top < kExponents - 1; ++top) {
    const int leaving = top > 8 ? counts[top - 8] : 0;
    whole += counts[top] - leaving;
    partial = (partial + leaving) / 2;
    if (top >= kIntegerBits && whole + partial > most) most = whole + partial, best_top = top;
  }
  return std::ldexp(1.f, best_top + 1 - kIntegerBits - kExponentBias);
}

// Writes each weight over `scale`, or zero for a stray.
void align(const uint16_t* weights, int inputs, float scale, int16_t* integers) {
  const float steps = 1 / scale;
  for (int at = 0; at < inputs; ++at) {
    const float scaled = widen(weights[at]) * steps;
    const uint32_t bits = std::bit_cast<uint32_t>(scaled);
    const bool in_range = (bits & 0x7fffffff) < std::bit_cast<uint32_t>(float(1 << kIntegerBits));
    const int whole = int(std::bit_cast<float>(bits & -uint32_t(in_range)));
    integers[at] = int16_t(whole & -int(float(whole) == scaled));
  }
}

bool is_stray(uint16_t weight, int16_t integer) { return integer == 0 && (weight & 0x7fff) != 0; }

}  // namespace

bool aligns_well(const uint16_t* weights, int outputs, int inputs) {
  const int samples = std::min(outputs, kSampledOutputs);
  std::vector<int16_t> integers(inputs);
  int64_t strays = 0;
  for (int sample = 0; sample < samples; ++sample) {
    // Even steps would meet one column of every panel, and a gated matrix has two kinds.
    const int output = share_start(outputs, samples, sample) + sample % (outputs / samples);
    const uint16_t* row = weights + size_t(output) * inputs;
    align(row, inputs, choose_scale(row, inputs), integers.data());
    for (int at = 0; at < inputs; ++at) strays += is_stray(row[at], integers[at]);
  }
  return strays * kWeightsPerStray <= int64_t(samples) * inputs;
}

std::vector<Stray> align_panel(const uint16_t* weights, int outputs, int inputs, uint32_t* words, float* scales) {
  std::vector<int16_t> integers(inputs + 1);
  std::vector<std::pair<int, int>> places;
  for (int column = 0; column < outputs; ++column) {
    const uint16_t* row = weights + size_t(column) * inputs;
    scales[column] = choose_scale(row, inputs);
    align(row, inputs, scales[column], integers.data());
    for (int at = 0; at < inputs; at += 2) {
      words[size_t(at) / 2 * kPanel + column] = uint16_t(integers[at]) | uint32_t(uint16_t(integers[at + 1])) << 16;
    }
    for (int at = 0; at < inputs; ++at) {
      if (is_stray(row[at], integers[at])) places.emplace_back(at, column);
    }
  }
  std::ranges::sort(places);
  std::vector<Stray> strays;
  int reached = 0;
  for (const auto& [input, column] : places) {
    for (; input - reached > UINT8_MAX; reached += UINT8_MAX) strays.push_back({UINT8_MAX, 0, 0});
    strays.push_back({uint8_t(input - reached), uint8_t(column), weights[size_t(column) * inputs + input]});
    reached = input;
  }
  return strays;
}

void restore_strays(std::span<const Stray> strays, int column, float* weights) {
  for (const Stray& stray : strays) {
    weights += stray.skip;
    if (stray.column == column && stray.weight) *weights = widen(stray.weight);
  }
}

}  // namespace foredraft
