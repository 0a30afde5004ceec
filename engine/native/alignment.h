// Stores bfloat16 weights as 16-bit integers, without changing any.
//
// A weight has 8 significant bits, so about 99% of an output's weights are whole multiples of one power of two,
// and less than 2^15 times it. The others, the strays, are set aside as they are.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace foredraft {

// Whether so few weights would be strays that aligning them pays. It looks at a sample of the outputs.
bool aligns_well(const uint16_t* weights, int outputs, int inputs);

// Packs the `outputs` rows of one panel into zeroed `words`, and writes their scales. Returns its strays.
std::vector<Stray> align_panel(const uint16_t* weights, int outputs, int inputs, uint32_t* words, float* scales);

// Writes the strays of one of a panel's columns to their places among its weights.
void restore_strays(std::span<const Stray> strays, int column, float* weights);

}  // namespace foredraft
