// Chooses tokens: the argmax of the processed logits plus Gumbel noise.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "dispatch.h"

namespace foredraft {

using Scored = std::pair<int32_t, float>;

// Mirrors foredraft_engine.sampling.SamplingMetadata.
struct SamplingMetadata {
  int row;
  double temperature;
  int top_k;
  double top_p, min_p;
  uint64_t seed;
  uint32_t index;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<int32_t> history;  // Empty without penalties.
  int prompt_length;
  std::vector<Scored> bias;  // Minus infinity bans a token.
  int logprobs;              // Negative for none.
  int guesses;
  std::string allowed;  // A bit for each token. Empty allows all.
};

struct SamplerOutput {
  int32_t token = 0;
  float logprob = 0;
  std::vector<Scored> top_logprobs;
  std::vector<Scored> guesses;
};

// Philox4x32-10 keyed by the seed, at counter (token, index, 0, 0): 23 bits, strictly inside (0, 1).
float uniform_noise(uint64_t seed, uint32_t index, uint32_t token);

std::vector<SamplerOutput> sample(Device& device, const float* logits, size_t stride, int vocab_size,
                                  const std::vector<SamplingMetadata>& inputs);

}  // namespace foredraft
