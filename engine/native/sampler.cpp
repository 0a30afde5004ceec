#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

namespace foredraft {
namespace {

// The noise lies in (-2.82, 16.64), so a token further than this below the best can never win.
constexpr double kNoiseSpan = 19.5;
// Tokens further than this below the best logit are not worth guessing.
constexpr double kGuessSpan = 10;

// A record, with the lists that it points to.
struct SamplingMetadata : SamplingRecord {
  explicit SamplingMetadata(Words words) {
    std::memcpy(static_cast<SamplingRecord*>(this), words.data(), sizeof(SamplingRecord));
    history = cut(words, history_at, history_length), path = cut(words, path_at, path_length);
    bias = cut(words, bias_at, 2 * bias_length), allowed = cut(words, allowed_at, allowed_length);
  }

  Words history, path, bias, allowed;
};

struct Candidate {
  int32_t token;
  double score;
};

// The one tie-break: the lower id wins.
bool better(const Candidate& a, const Candidate& b) { return a.score != b.score ? a.score > b.score : a.token < b.token; }

void keep_best(std::vector<Candidate>& candidates, size_t count) {
  count = std::min(count, candidates.size());
  std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end(), better);
  candidates.resize(count);
}

class RowSampler {
 public:
  RowSampler(const Kernels& kernels, int vocab_size) : kernels_(kernels), size_(vocab_size) {}

  // `out` takes the token and its log probability, then the guesses, and `top` the alternatives.
  void choose(const float* raw, const SamplingMetadata& input, float* out, float* top) {
    const float* logits = adjust(raw, input);
    const float peak = kernels_.maximum(logits, size_);
    const double span = std::max(kNoiseSpan * input.temperature, input.guesses ? kGuessSpan : 0);
    std::vector<Candidate> candidates = within(logits, peak, span);
    if (input.temperature > 0) {
      filter(candidates, logits, peak, input);
      // Scaling the noise up, not the logits down, is safe at any temperature.
      for (Candidate& candidate : candidates) {
        const double uniform = uniform_noise(input.seed, input.index, candidate.token);
        candidate.score -= input.temperature * std::log(-std::log(uniform));
      }
    }
    out[0] = candidates.empty() ? 0 : float(std::min_element(candidates.begin(), candidates.end(), better)->token);
    if (input.guesses && !candidates.empty()) guess(candidates, input.guesses, out + 2);
    out[1] = input.logprobs >= 0 ? add_logprobs(raw, int(out[0]), input.logprobs, top) : 0;
  }

 private:
  bool known(int token) const { return 0 <= token && token < size_; }

  const float* adjust(const float* raw, const SamplingMetadata& input) {
    if (input.history.empty() && input.bias.empty() && input.allowed.empty()) return raw;
    adjusted_.assign(raw, raw + size_);
    if (!input.history.empty()) penalise(input);
    for (int at = 0; at < input.bias_length; ++at) {
      if (known(input.bias[at])) adjusted_[input.bias[at]] += std::bit_cast<float>(input.bias[input.bias_length + at]);
    }
    if (!input.allowed.empty()) ban_all_but(input.allowed);
    return adjusted_.data();
  }

  void penalise(const SamplingMetadata& input) {
    marks_.resize(size_);
    int position = 0;
    for (const Words tokens : {input.history, input.path}) {
      for (const int token : tokens) {
        const bool in_output = position++ >= input.prompt_length;
        if (known(token)) marks_[token] = std::max(marks_[token], 1) + in_output;
      }
    }
    for (const Words tokens : {input.history, input.path}) {
      for (const int token : tokens) {
        if (!known(token) || marks_[token] == 0) continue;
        const int count = std::exchange(marks_[token], 0) - 1;
        float& logit = adjusted_[token];
        logit = logit > 0 ? logit / input.repetition_penalty : logit * input.repetition_penalty;
        if (count) logit -= input.frequency_penalty * float(count) + input.presence_penalty;
      }
    }
  }

  void ban_all_but(Words allowed) {
    for (int first = 0; first < size_; first += 32) {
      const uint32_t bits = size_t(first / 32) < allowed.size() ? allowed[first / 32] : 0;
      if (bits == UINT32_MAX) continue;
      for (int token = first; token < std::min(first + 32, size_); ++token) {
        if (!(bits >> (token - first) & 1)) adjusted_[token] = -std::numeric_limits<float>::infinity();
      }
    }
  }

  // The tokens within `span` of the peak, scored relative to it.
  std::vector<Candidate> within(const float* logits, float peak, double span) {
    if (!std::isfinite(peak)) return {};
    indices_.resize(size_ + 1);
    std::vector<Candidate> found(kernels_.find_at_least(logits, size_, float(peak - span), indices_.data()));
    for (size_t at = 0; at < found.size(); ++at) found[at] = {indices_[at], double(logits[indices_[at]]) - peak};
    return found;
  }

  void filter(std::vector<Candidate>& candidates, const float* logits, float peak, const SamplingMetadata& input) const {
    const auto mass = [&](const Candidate& candidate) { return std::exp(candidate.score / input.temperature); };
    const bool limited = input.top_k > 0 && input.top_k < size_;
    if (limited) keep_best(candidates, input.top_k);
    if (input.top_p < 1) {
      double total = 0;
      if (limited) {
        for (const Candidate& candidate : candidates) total += mass(candidate);
      } else {
        const double scale = std::min(1 / input.temperature, double(std::numeric_limits<float>::max()));
        total = kernels_.sum_exp(logits, size_, peak, float(scale));
      }
      // A heap sorts no further than the few tokens that are kept.
      const auto worse = [](const Candidate& a, const Candidate& b) { return better(b, a); };
      std::make_heap(candidates.begin(), candidates.end(), worse);
      auto dropped_end = candidates.end();
      for (double kept = 0; dropped_end != candidates.begin() && kept / total < input.top_p;) {
        std::pop_heap(candidates.begin(), dropped_end, worse);
        kept += mass(*--dropped_end);
      }
      candidates.erase(candidates.begin(), dropped_end);
    }
    if (input.min_p > 0) std::erase_if(candidates, [&](const Candidate& one) { return mass(one) < input.min_p; });
  }

  // Another model sees the same noise and slightly other logits, so a softmax of the noisy scores
  // estimates what it will choose.
  static void guess(std::vector<Candidate>& candidates, int count, float* out) {
    const double best = std::min_element(candidates.begin(), candidates.end(), better)->score;
    double total = 0;
    for (const Candidate& candidate : candidates) {
      if (candidate.score >= best - kGuessSpan) total += std::exp(candidate.score - best);
    }
    keep_best(candidates, count);
    for (const auto& [token, score] : candidates) *out++ = float(token), *out++ = float(std::exp(score - best) / total);
  }

  // Returns the chosen token's.
  float add_logprobs(const float* raw, int chosen, int count, float* out) {
    const float peak = kernels_.maximum(raw, size_);
    const double log_total = std::log(double(kernels_.sum_exp(raw, size_, peak, 1)));
    const float logprob = float(double(raw[chosen]) - peak - log_total);
    if (count == 0) return logprob;
    std::vector<Candidate> top = within(raw, peak, kNoiseSpan);
    if (int(top.size()) < count) top = within(raw, peak, std::numeric_limits<double>::infinity());
    keep_best(top, count);
    for (const auto& [token, score] : top) *out++ = float(token), *out++ = float(score - log_total);
    return logprob;
  }

  const Kernels& kernels_;
  const int size_;
  std::vector<float> adjusted_;
  std::vector<int32_t> indices_;
  // 0 for an unseen token, otherwise 1 more than its count in the output. All are 0 between rows.
  std::vector<int> marks_;
};

}  // namespace

float uniform_noise(uint64_t seed, uint32_t index, uint32_t token) {
  uint32_t a = token, b = index, c = 0, d = 0;
  uint32_t low_key = uint32_t(seed), high_key = uint32_t(seed >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t from_a = uint64_t(0xD2511F53) * a, from_c = uint64_t(0xCD9E8D57) * c;
    a = uint32_t(from_c >> 32) ^ b ^ low_key;
    b = uint32_t(from_c);
    c = uint32_t(from_a >> 32) ^ d ^ high_key;
    d = uint32_t(from_a);
    low_key += 0x9E3779B9, high_key += 0xBB67AE85;
  }
  return (float(a >> 9) + 0.5f) / (1 << 23);
}

void sample(Device& device, const Logits& logits, Words sampling, const Results& results) {
  require(size_t(results.rows) * kRecordWords <= sampling.size(), "a result has no record");
  std::vector<SamplingMetadata> inputs;
  for (int at = 0; at < results.rows; ++at) {
    const SamplingMetadata& input = inputs.emplace_back(sampling.subspan(at * kRecordWords));
    if (input.row < 0 || input.row >= logits.rows) throw std::out_of_range("no such row of logits");
    require(0 <= input.guesses && input.guesses <= results.guesses, "the results have no room for the guesses");
    require(2 * (1 + results.guesses + std::max(0, input.logprobs)) <= results.width, "the results are too narrow");
  }
  std::fill_n(results.values, size_t(results.rows) * results.width, std::numeric_limits<float>::quiet_NaN());
  ThreadPool::Shift shift(device.pool);
  std::vector<RowSampler> samplers(device.pool.size(), RowSampler(device.kernels, logits.vocab_size));
  device.pool.run(results.rows, [&](int at, int thread) {
    float* out = results.values + size_t(at) * results.width;
    samplers[thread].choose(logits.values + inputs[at].row * logits.stride, inputs[at], out, out + 2 + 2 * results.guesses);
  });
}

}  // namespace foredraft
