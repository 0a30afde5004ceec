// What a sequence keeps from step to step, and how its rows ask to be sampled.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "../formats.h"

namespace foredraft {

namespace py = pybind11;
using Integers = std::vector<int32_t>;

// Tokens, then as many float32 biases.
inline Integers pack_bias(const std::map<int32_t, float>& bias) {
  Integers words(2 * bias.size());
  size_t at = 0;
  for (const auto& [token, value] : bias) {
    words[at] = token;
    std::memcpy(&words[bias.size() + at++], &value, sizeof value);
  }
  return words;
}

// Mirrors a SequenceData. Its list of tokens stays the truth: either side may append to it.
class Sequence {
 public:
  explicit Sequence(const py::object& data)
      : prompt_length(data.attr("prompt_length").cast<int>()),
        scope(data.attr("cache_scope").cast<std::string>()),
        list_(data.attr("tokens")) {
    const py::object params = data.attr("params");
    const auto number = [&](const char* name) { return params.attr(name).cast<double>(); };
    SamplingRecord& record = settings;
    record.seed = params.attr("seed").cast<uint64_t>();
    record.top_k = params.attr("top_k").cast<int>();
    record.temperature = number("temperature"), record.top_p = number("top_p"), record.min_p = number("min_p");
    record.filtered = record.temperature > 0 && (record.top_k > 0 || record.top_p < 1 || record.min_p > 0);
    // Its inverse must fit a float32.
    const double temperature = record.temperature > 0 ? std::max(record.temperature, 1e-30) : 0;
    record.gpu_temperature = float(temperature), record.gpu_top_p = float(record.top_p);
    record.gpu_min_p_gap = record.min_p > 0 ? float(-temperature * std::log(record.min_p)) : INFINITY;
    record.repetition_penalty = float(number("repetition_penalty"));
    record.presence_penalty = float(number("presence_penalty"));
    record.frequency_penalty = float(number("frequency_penalty"));
    record.prompt_length = prompt_length;
    has_penalties = params.attr("has_penalties").cast<bool>();
    min_tokens = params.attr("min_tokens").cast<int>();
    for (const py::handle token : params.attr("end_token_ids")) end_tokens_.push_back(token.cast<int>());
    std::sort(end_tokens_.begin(), end_tokens_.end());
    auto biases = py::dict(params.attr("logit_bias")).cast<std::map<int32_t, float>>();
    bias = pack_bias(biases);
    if (!min_tokens) return;
    for (const int token : end_tokens_) biases[token] = -INFINITY;
    early_bias = pack_bias(biases);
  }

  int length() const { return int(PyList_GET_SIZE(list_.ptr())); }

  Words tokens() {
    for (int at = int(tokens_.size()); at < length(); ++at) {
      tokens_.push_back(py::handle(PyList_GET_ITEM(list_.ptr(), at)).cast<int32_t>());
    }
    return tokens_;
  }

  void append(int token) { list_.append(token); }
  bool ends_with(int token) const { return std::binary_search(end_tokens_.begin(), end_tokens_.end(), token); }

  const int prompt_length;
  const std::string scope;
  SamplingRecord settings{};
  bool has_penalties;
  int min_tokens;
  // `early_bias` holds before `min_tokens`, and bans the end tokens too.
  Integers bias, early_bias;

 private:
  py::list list_;
  Integers tokens_, end_tokens_;
};

class SamplingWriter {
 public:
  // Asks for the token after the sequence's first `length` tokens and then `path`.
  void add(Sequence& sequence, int length, Words path, int row, int logprobs, int guesses, std::string_view allowed) {
    if (&sequence != last_) last_ = &sequence, history_at_ = bias_at_[0] = bias_at_[1] = -1;
    SamplingRecord record = sequence.settings;
    const int index = length - sequence.prompt_length + int(path.size());
    record.row = row, record.index = index, record.logprobs = logprobs, record.guesses = guesses;
    if (sequence.has_penalties) {
      // The rows of one draft share their history, which can be long.
      if (history_at_ < 0) history_at_ = append(sequence.tokens());
      record.history_at = history_at_, record.history_length = length;
      record.path_at = append(path), record.path_length = int(path.size());
    }
    const bool early = index < sequence.min_tokens;
    const Integers& bias = early ? sequence.early_bias : sequence.bias;
    if (bias_at_[early] < 0) bias_at_[early] = append(bias);
    record.bias_at = bias_at_[early], record.bias_length = int(bias.size() / 2);
    record.allowed_at = int(lists_.size()), record.allowed_length = int((allowed.size() + 3) / 4);
    lists_.resize(lists_.size() + record.allowed_length);
    std::copy(allowed.begin(), allowed.end(), reinterpret_cast<char*>(lists_.data() + record.allowed_at));
    records_.push_back(record);
  }

  // Forces a token, for the sake of its log probability.
  void add_scored(int token, int row, int logprobs) {
    SamplingRecord record{.row = row, .logprobs = logprobs};
    record.allowed_at = int(lists_.size()), record.allowed_length = token / 32 + 1;
    record.repetition_penalty = record.gpu_top_p = record.top_p = 1;
    lists_.resize(lists_.size() + record.allowed_length);
    lists_.back() = int32_t(1u << token % 32);
    records_.push_back(record);
  }

  int count() const { return int(records_.size()); }

  Integers finish() const {
    Integers words(count() * kRecordWords);
    for (int at = 0; at < count(); ++at) {
      SamplingRecord record = records_[at];
      for (int32_t* offset : {&record.history_at, &record.path_at, &record.bias_at, &record.allowed_at}) {
        *offset += (count() - at) * kRecordWords;
      }
      std::memcpy(&words[at * kRecordWords], &record, sizeof record);
    }
    words.insert(words.end(), lists_.begin(), lists_.end());
    return words;
  }

 private:
  int append(Words values) {
    lists_.insert(lists_.end(), values.begin(), values.end());
    return int(lists_.size() - values.size());
  }

  std::vector<SamplingRecord> records_;
  Integers lists_;
  const Sequence* last_ = nullptr;
  int history_at_, bias_at_[2];
};

// The table of a SamplerOutputs.
struct Samples {
  const float* row(int at) const {
    require(at < rows, "a sample is missing");
    return values + size_t(at) * width;
  }

  const float* values;
  int rows, width;
};

}  // namespace foredraft
