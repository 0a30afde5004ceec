// Chooses tokens: the argmax of the processed logits plus Gumbel noise.
#pragma once

#include <cstdint>

#include "dispatch.h"
#include "formats.h"

namespace foredraft {

// Philox4x32-10 keyed by the seed, at counter (token, index, 0, 0): 23 bits, strictly inside (0, 1).
float uniform_noise(uint64_t seed, uint32_t index, uint32_t token);

struct Logits {
  const float* values;
  size_t stride;
  int rows, vocab_size;
};

// The table of a SamplerOutputs, with room for `guesses` in each row.
struct Results {
  float* values;
  int rows, width, guesses;
};

void sample(Device& device, const Logits& logits, Words sampling, const Results& results);

}  // namespace foredraft
